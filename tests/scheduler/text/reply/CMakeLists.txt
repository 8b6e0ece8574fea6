cistern_test(reply_test
  SOURCES reply_parser_test.cc reply_plan_test.cc
  DEPS cistern_heap_use cistern_reply cistern_test_support)

cistern_test_program(reply_driver
  SOURCES reply_driver.cc
  DEPS cistern_grammar_client)
cistern_use_headers(reply_driver cistern_unoptimized_tests)
