cistern_test(model_test
  SOURCES checkpoint_test.cc config_test.cc gguf/gguf_file_test.cc weight_digest_test.cc
  DEPS cistern_model_spec cistern_test_support)
add_subdirectory(quantized)
