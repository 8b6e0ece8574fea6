cistern_test(http_test
  SOURCES request_parser_test.cc
  DEPS cistern_http_api rapidcheck)
