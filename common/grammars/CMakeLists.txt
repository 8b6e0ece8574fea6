cistern_library(cistern_grammar_protocol
  SOURCES channel.cc protocol.cc
  DEPS Boost::headers cistern_common)
