cistern_library(cistern_grammar_pieces
  SOURCES piece_format.cc
  DEPS cistern_common)
