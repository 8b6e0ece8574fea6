cistern_test(jinja_test
  SOURCES template_test.cc
  DEPS cistern_jinja cistern_test_support)
