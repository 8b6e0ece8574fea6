cistern_library(cistern_model_spec
  SOURCES checkpoint.cc config_reader.cc cuda_memory.cc families/baichuan.cc families/family.cc
          families/fields.cc families/gemma3.cc families/gpt2.cc families/internlm2.cc
          families/llama.cc families/mistral.cc families/phi3.cc families/qwen.cc
          input_file.cc rope.cc shard.cc weight_table.cc worker_memory.cc
  DEPS absl::function_ref cistern_common)

add_subdirectory(formats)
