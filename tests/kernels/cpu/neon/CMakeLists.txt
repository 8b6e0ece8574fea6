# The CPU's kernels and the op suite, for Arm and nothing else. It is a project of its own because it
# has another compiler. scripts/test_neon.sh builds and runs it.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(cistern_neon LANGUAGES CXX)

set(ARM_ROOT "" CACHE PATH "Where Debian's arm64 packages are unpacked")
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../../../..)
set(libraries ${ARM_ROOT}/usr/lib/aarch64-linux-gnu)

set(MOLD OFF)  # The cross compiler has only its own linker.
include(${root}/cmake/toolchain.cmake)
add_compile_definitions(FMT_HEADER_ONLY)
include_directories(${root})
include_directories(SYSTEM ${ARM_ROOT}/usr/include)

# Takes the back end's sources and settings from its own folder, less what needs Gloo.
function(cistern_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  list(REMOVE_ITEM ARG_SOURCES gloo_communicator.cc)
  add_library(${name} OBJECT ${ARG_SOURCES})
endfunction()
add_subdirectory(${root}/kernels/cpu backend)

file(GLOB suite CONFIGURE_DEPENDS ${root}/tests/kernels/*.cc ${root}/tests/kernels/cpu/*.cc)
file(GLOB abseil ${libraries}/libabsl_*.a)
add_executable(neon_kernels_test ${suite} ${root}/common/check.cc)
target_precompile_headers(neon_kernels_test PRIVATE <random> <gtest/gtest.h> <absl/status/statusor.h>)
target_compile_options(neon_kernels_test PRIVATE -O1)
target_link_libraries(neon_kernels_test PRIVATE
  cistern_cpu_backend ${libraries}/libgtest_main.a ${libraries}/libgtest.a
  ${libraries}/libhwy.so -Wl,--start-group ${abseil} -Wl,--end-group)

include(${root}/cmake/unity.cmake)
cistern_group_sources(${PROJECT_SOURCE_DIR})
