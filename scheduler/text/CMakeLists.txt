cistern_library(cistern_text
  SOURCES text_stream.cc tokenizer/added_tokens.cc tokenizer/bpe.cc tokenizer/byte_alphabet.cc
          tokenizer/decoder.cc tokenizer/marker_set.cc tokenizer/merges.cc tokenizer/metaspace.cc
          tokenizer/normal_form.cc tokenizer/normalizer.cc tokenizer/pattern.cc
          tokenizer/post_processor.cc tokenizer/pre_tokenizer.cc tokenizer/regex_dialect.cc
          tokenizer/setting.cc tokenizer/tokenizer.cc tokenizer/unicode.cc tokenizer/vocabulary.cc
          tokenizer/files/byte_level_styles.cc tokenizer/files/declared_tokens.cc
          tokenizer/files/gguf_stages.cc tokenizer/files/gguf_tokens.cc
          tokenizer/files/json_stages.cc
          tokenizer/files/model_folder.cc tokenizer/files/sentencepiece_file.cc
          tokenizer/files/sentencepiece_settings.cc tokenizer/files/sentencepiece_stages.cc
          tokenizer/files/tokenizer_file.cc tokenizer/files/vocab_files.cc
  DEPS cistern_common cistern_model_spec absl::function_ref absl::inlined_vector absl::strings
       PkgConfig::pcre2 PkgConfig::utf8proc)

add_subdirectory(jinja)
add_subdirectory(chat)
add_subdirectory(reply)
