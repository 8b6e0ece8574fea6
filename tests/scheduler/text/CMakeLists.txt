cistern_test(text_test
  SOURCES text_stream_test.cc tokenizer/sentencepiece_test.cc tokenizer/tokenizer_test.cc
  DEPS cistern_text rapidcheck)

cistern_test(encode_memory_test
  SOURCES tokenizer/encode_memory_test.cc
  DEPS cistern_heap_use cistern_text)

cistern_test(pattern_without_jit_test
  SOURCES tokenizer/pattern_without_jit_test.cc
  DEPS cistern_text)

cistern_test_program(tokenizer_driver
  SOURCES tokenizer/tokenizer_driver.cc
  DEPS cistern_text)

add_subdirectory(chat)
add_subdirectory(jinja)
add_subdirectory(reply)
