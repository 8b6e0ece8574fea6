cistern_library(cistern_test_support
  SOURCES temp_dir.cc tiny_model.cc
  DEPS cistern_common)
cistern_use_headers(cistern_test_support cistern_unoptimized_tests)

# It replaces operator new, so a test that links it is a program of its own.
add_library(cistern_heap_use OBJECT heap_use.cc)
target_include_directories(cistern_heap_use PUBLIC ${PROJECT_SOURCE_DIR})

add_executable(planted_bug planted_bug.cc)
set_target_properties(planted_bug PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
