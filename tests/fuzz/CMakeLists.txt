# cistern_fuzzer(name DEPS libraries...)
# Builds <name>_fuzz.cc. Its seeds are in seeds/<name>/ and its dictionary, if any, is <name>.dict.
# Without CISTERN_FUZZ the file is only compiled, so that it keeps building and clang-tidy sees it.
function(cistern_fuzzer name)
  cmake_parse_arguments(ARG "" "" "DEPS" ${ARGN})
  set(target ${name}_fuzz)
  if(CISTERN_FUZZ)
    add_executable(${target} ${target}.cc)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    set_target_properties(${target} PROPERTIES
                          RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  else()
    add_library(${target} OBJECT ${target}.cc)
    target_compile_options(${target} PRIVATE -O0)
  endif()
  target_link_libraries(${target} PRIVATE ${ARG_DEPS})
endfunction()

cistern_fuzzer(tokenizer_file DEPS cistern_text)
cistern_fuzzer(tokenizer_text DEPS cistern_text)
cistern_fuzzer(safetensors DEPS cistern_model_spec)
cistern_fuzzer(torch_file DEPS cistern_model_spec)
cistern_fuzzer(request_json DEPS cistern_http_json)
cistern_fuzzer(template DEPS cistern_jinja)
