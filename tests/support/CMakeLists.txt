cistern_library(cistern_test_support
  SOURCES temp_dir.cc tiny_model.cc
  DEPS cistern_common)
cistern_use_headers(cistern_test_support cistern_unoptimized_tests)

# It replaces operator new, so a test that links it is a program of its own.
add_library(cistern_heap_use OBJECT heap_use.cc)
target_include_directories(cistern_heap_use PUBLIC ${PROJECT_SOURCE_DIR})

# Every test links it under ThreadSanitizer.
add_library(cistern_status_unref OBJECT status_unref.cc)

cistern_test_program(planted_bug SOURCES planted_bug.cc)
