cistern_library(cistern_model_spec
  SOURCES checkpoint.cc config_reader.cc families/baichuan.cc families/family.cc
          families/fields.cc families/gemma3.cc families/gpt2.cc families/internlm2.cc
          families/llama.cc families/mistral.cc families/phi3.cc families/qwen.cc
          files_stamp.cc input_file.cc part_reader.cc rope.cc shard.cc spare_tensors.cc
          tensor_matcher.cc weight_digest.cc weight_table.cc weights_check.cc
  DEPS absl::function_ref absl::strings cistern_common PkgConfig::xxhash)

add_subdirectory(formats)
add_subdirectory(gguf)
add_subdirectory(memory)
add_subdirectory(quantized)
