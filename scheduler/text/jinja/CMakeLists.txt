cistern_library(cistern_jinja
  SOURCES access.cc arithmetic.cc builtins.cc comparison.cc container_methods.cc error.cc
          expression_parser.cc expressions.cc format.cc global_functions.cc json.cc lexer.cc
          objects.cc parser.cc predicates.cc print.cc scalar_filters.cc sequence_filters.cc
          statements.cc string_methods.cc string_operations.cc template.cc text.cc unicode.cc
          value.cc walk.cc
  DEPS cistern_text)
