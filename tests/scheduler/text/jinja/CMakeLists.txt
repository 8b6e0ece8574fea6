cistern_test(chat_test
  SOURCES chat_template_test.cc template_test.cc
  DEPS cistern_chat cistern_test_support)

cistern_test(render_memory_test
  SOURCES render_memory_test.cc
  DEPS cistern_chat cistern_heap_use cistern_test_support)

add_executable(chat_driver chat_driver.cc)
target_link_libraries(chat_driver PRIVATE cistern_chat)
cistern_use_headers(chat_driver cistern_unoptimized_tests)
set_target_properties(chat_driver PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
