cistern_library(cistern_text
  SOURCES text_stream.cc tokenizer.cc utf8.cc
          pipeline/added_tokens.cc pipeline/bpe.cc pipeline/byte_alphabet.cc
          pipeline/declared_tokens.cc pipeline/decoder.cc pipeline/marker_set.cc pipeline/merges.cc
          pipeline/metaspace.cc pipeline/normal_form.cc pipeline/normalizer.cc pipeline/pattern.cc
          pipeline/post_processor.cc pipeline/pre_tokenizer.cc pipeline/regex_dialect.cc
          pipeline/sentencepiece_file.cc pipeline/sentencepiece_settings.cc
          pipeline/sentencepiece_stages.cc pipeline/setting.cc pipeline/stages.cc
          pipeline/tokenizer_file.cc pipeline/unicode.cc pipeline/vocab_files.cc
          pipeline/vocabulary.cc
  DEPS cistern_common absl::function_ref absl::inlined_vector absl::strings PkgConfig::pcre2
       PkgConfig::utf8proc)

add_subdirectory(jinja)

cistern_library(cistern_chat
  SOURCES chat_config.cc chat_encoder.cc chat_markers.cc chat_probe.cc chat_template.cc tool_calls.cc
  DEPS cistern_jinja)
