cistern_test(json_test
  SOURCES json_test.cc
  DEPS cistern_json rapidcheck)
