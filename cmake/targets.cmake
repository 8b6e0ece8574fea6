# The kinds of target in this project.

# A sanitized library compiles in less than half the time without optimisation, and is checked no
# less. Only those in which the tests spend their time are worth optimising.
function(cistern_use_library_headers name)
  set(hot "^cistern_(core|cpu_backend|worker_model)$")
  if(CISTERN_SANITIZE STREQUAL thread)
    set(hot "^cistern_cpu_backend$")
  endif()
  if(CISTERN_SANITIZE AND NOT name MATCHES "${hot}")
    cistern_use_headers(${name} cistern_unoptimized_headers)
  else()
    cistern_use_headers(${name} cistern_headers)
  endif()
endfunction()

# cistern_library(name SOURCES files... DEPS libraries...)
function(cistern_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARG_DEPS})
  cistern_use_library_headers(${name})
endfunction()

# cistern_test_program(name SOURCES files... DEPS libraries...)
# A program in test-bin/ that a test or a benchmark runs.
function(cistern_test_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endfunction()

# cistern_test(name [OPTIMIZED] SOURCES files... DEPS libraries...)
# Test code is compiled without optimisation, in a third of the time, unless it says OPTIMIZED.
# The target unit_tests builds them all, and each one's tests have its name as their ctest label.
function(cistern_test name)
  cmake_parse_arguments(ARG "OPTIMIZED" "" "SOURCES;DEPS" ${ARGN})
  cistern_test_program(${name} SOURCES ${ARG_SOURCES} DEPS ${ARG_DEPS} GTest::gmock GTest::gtest_main)
  if(CISTERN_SANITIZE STREQUAL thread)
    target_link_libraries(${name} PRIVATE cistern_status_unref)
  endif()
  if(ARG_OPTIMIZED)
    cistern_use_headers(${name} cistern_headers)
  else()
    cistern_use_headers(${name} cistern_unoptimized_tests)
  endif()
  add_dependencies(unit_tests ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST
                       PROPERTIES TIMEOUT 300 ENVIRONMENT RC_PARAMS=seed=1 LABELS ${name})
endfunction()
