if(CISTERN_FUZZ)
  # Optimised, so that a fuzzer tries more inputs in its time.
  cistern_header_set(cistern_covered_headers OPTIONS -O1 -fsanitize=fuzzer-no-link)
endif()

# Has the target, and our libraries that it links, report their coverage to libFuzzer. That makes
# code many times slower, and the sanitizers' tests share this build, so it goes no further. The core,
# the generated messages and the tests' support are linked, but no fuzzer's input reaches them.
function(report_coverage target)
  if(NOT target MATCHES "^cistern_|_fuzz$" OR target MATCHES "_(core|headers|proto|test_support)$")
    return()
  endif()
  cistern_use_headers(${target} cistern_covered_headers)
  get_target_property(libraries ${target} LINK_LIBRARIES)
  foreach(library IN LISTS libraries)
    report_coverage(${library})
  endforeach()
endfunction()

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
    cistern_use_headers(${target} cistern_unoptimized_tests)
  endif()
  target_link_libraries(${target} PRIVATE ${ARG_DEPS})
  if(CISTERN_FUZZ)
    report_coverage(${target})
  endif()
endfunction()

cistern_fuzzer(tokenizer_file DEPS cistern_text cistern_test_support)
cistern_fuzzer(tokenizer_text DEPS cistern_text)
cistern_fuzzer(safetensors DEPS cistern_model_spec)
cistern_fuzzer(torch_file DEPS cistern_model_spec)
cistern_fuzzer(gguf DEPS cistern_model_spec)
cistern_fuzzer(packed_module DEPS cistern_model_spec cistern_test_support)
cistern_fuzzer(request_json DEPS cistern_dialects)
cistern_fuzzer(template DEPS cistern_jinja)
cistern_fuzzer(reply DEPS cistern_reply)
cistern_fuzzer(batch_input DEPS cistern_batch_rows)
cistern_fuzzer(http2_frames DEPS cistern_grpc_api)

# It takes one file of the worker's runtime, as coverage would slow the kernels that the rest links.
cistern_fuzzer(step_masks DEPS absl::function_ref cistern_rpc)
target_sources(step_masks_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/worker/runtime/range_checks.cc)
cistern_fuzzer(grpc_request DEPS cistern_grpc_api)
cistern_fuzzer(grammar_reply DEPS cistern_grammar_protocol)
cistern_fuzzer(grammar_piece DEPS cistern_grammar_pieces)
