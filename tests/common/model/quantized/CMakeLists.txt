cistern_test(quantized_model_test
  SOURCES column_cut_test.cc quant_config_test.cc quantized_layout_test.cc tile_reader_test.cc
  DEPS cistern_model_spec cistern_test_support)
