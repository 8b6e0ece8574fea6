target_sources(cistern_model_spec PRIVATE
               architectures.cc block_tensor.cc block_types.cc gguf_file.cc gguf_header.cc
               gguf_model.cc gguf_parts.cc gguf_path.cc gguf_settings.cc gguf_spec.cc)
