# Most of a small file's compile time goes to standard and third-party headers, so those are
# compiled once.

set(common_headers
  <algorithm> <array> <bit> <charconv> <chrono> <cmath> <condition_variable> <deque> <filesystem>
  <functional> <map> <memory> <mutex> <optional> <set> <span> <string> <thread> <variant> <vector>
  <absl/container/flat_hash_map.h> <absl/status/statusor.h> <fmt/core.h>)

# cistern_header_set(name [HEADERS more...] [DEPS libraries...] [OPTIONS flags...])
function(cistern_header_set name)
  cmake_parse_arguments(ARG "" "" "HEADERS;DEPS;OPTIONS" ${ARGN})
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cc CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cc)
  target_precompile_headers(${name} PRIVATE ${common_headers} ${ARG_HEADERS})
  target_link_libraries(${name} PUBLIC absl::flat_hash_map absl::statusor fmt::fmt ${ARG_DEPS})
  target_compile_options(${name} PUBLIC ${ARG_OPTIONS})
endfunction()

# Precompiled headers work only with the flags that they were compiled with, so the target gets those.
function(cistern_use_headers target set)
  target_link_libraries(${target} PRIVATE ${set})
  target_precompile_headers(${target} REUSE_FROM ${set})
endfunction()

# g++ 12 sees an overflow in std::string's move that is not there, once <string> is precompiled.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-array-bounds>)
endif()

cistern_header_set(cistern_headers)
if(CISTERN_SANITIZE)
  cistern_header_set(cistern_unoptimized_headers OPTIONS -O0)
endif()
