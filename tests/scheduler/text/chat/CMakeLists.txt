cistern_test(chat_test
  SOURCES chat_builder_test.cc chat_template_test.cc
  DEPS cistern_chat cistern_test_support)

cistern_test(render_memory_test
  SOURCES render_memory_test.cc
  DEPS cistern_chat cistern_heap_use cistern_test_support)

cistern_test_program(chat_driver
  SOURCES chat_driver.cc
  DEPS cistern_dialects)
cistern_use_headers(chat_driver cistern_unoptimized_tests)

cistern_test_program(encoder_driver
  SOURCES encoder_driver.cc
  DEPS cistern_dialects)
cistern_use_headers(encoder_driver cistern_unoptimized_tests)
