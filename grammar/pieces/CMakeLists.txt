cistern_library(cistern_grammar_pieces
  SOURCES gbnf.cc piece_format.cc
          schema/document.cc schema/formats.cc schema/members.cc schema/notation.cc
          schema/numbers.cc schema/reader.cc schema/schema.cc schema/shape.cc
          schema/shape_finder.cc schema/validation.cc schema/violations.cc schema/writer.cc
          text/automaton.cc text/char_set.cc text/regex.cc text/regex_parser.cc text/rule_set.cc
          text/scanner.cc text/text_rules.cc
  DEPS cistern_common PkgConfig::utf8proc)
