target_sources(cistern_model_spec PRIVATE gguf_file.cc gguf_header.cc gguf_path.cc)
