cistern_test(text_test SOURCES sentencepiece_test.cc text_stream_test.cc tokenizer_test.cc
             DEPS cistern_text rapidcheck)

cistern_test(encode_memory_test SOURCES encode_memory_test.cc DEPS cistern_heap_use cistern_text)

add_executable(tokenizer_driver tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE cistern_text)
set_target_properties(tokenizer_driver PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
