target_sources(cistern_model_spec PRIVATE catalog.cc safetensors.cc stored_tensor.cc)
