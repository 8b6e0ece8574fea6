target_sources(cistern_model_spec PRIVATE
  column_cut.cc module_pattern.cc packed_matcher.cc packed_module.cc packed_tensor.cc
  quant_config.cc quant_methods.cc quant_policy.cc tile_reader.cc)
target_link_libraries(cistern_model_spec PRIVATE PkgConfig::pcre2)
