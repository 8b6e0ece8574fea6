cistern_library(cistern_model_spec
  SOURCES checkpoint.cc config_reader.cc cuda_memory.cc families/family.cc families/llama.cc families/qwen2.cc
          input_file.cc rope.cc shard.cc weight_table.cc worker_memory.cc
  DEPS cistern_common)

add_subdirectory(formats)
