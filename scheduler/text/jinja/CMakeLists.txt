cistern_library(cistern_jinja
  SOURCES access.cc arithmetic.cc comparison.cc error.cc evaluate_expressions.cc
          evaluate_statements.cc objects.cc print.cc template.cc text.cc unicode.cc value.cc
          builtins/builtins.cc builtins/container_methods.cc builtins/format.cc
          builtins/global_functions.cc builtins/predicates.cc builtins/scalar_filters.cc
          builtins/sequence_filters.cc builtins/string_methods.cc builtins/string_operations.cc
          syntax/expression_parser.cc syntax/lexer.cc syntax/parser.cc syntax/walk.cc
  DEPS cistern_text)
