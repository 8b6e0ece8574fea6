target_sources(cistern_model_spec PRIVATE column_cut.cc quant_policy.cc)
