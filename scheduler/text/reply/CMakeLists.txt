cistern_library(cistern_reply
  SOURCES call_parser.cc json_copier.cc matchers.cc parameter_types.cc reply_format.cc
          reply_grammar.cc reply_parser.cc reply_plan.cc structure.cc syntax.cc xml_copier.cc
  DEPS cistern_chat cistern_json)
