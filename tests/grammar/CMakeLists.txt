add_subdirectory(pieces)

cistern_test(grammar_process_test
  SOURCES channel_test.cc grammar_process_test.cc
  DEPS cistern_grammar_client cistern_test_support)
target_compile_definitions(grammar_process_test PRIVATE
  CISTERN_GRAMMAR_PATH="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/cistern-grammar")
if(TARGET cistern-grammar)
  add_dependencies(grammar_process_test cistern-grammar)
endif()
