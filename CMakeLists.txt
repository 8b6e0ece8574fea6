cmake_minimum_required(VERSION 3.25)
project(cistern VERSION 0.1.0 LANGUAGES C CXX)

option(CISTERN_TESTS "Build the tests and benchmarks" OFF)
option(CISTERN_CUDA "Build cistern-worker-cuda, if there is a CUDA 13 toolkit" ON)
option(CISTERN_FUZZ "Build the fuzzers; needs clang" OFF)
set(CISTERN_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize= takes them")

# CMake 3.25.1 cannot find a CUDA toolkit that lacks this library, as version 13 does.
add_library(CUDA::nvToolsExt INTERFACE IMPORTED)

include(cmake/toolchain.cmake)
include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)
include(cmake/precompiled_headers.cmake)
include(cmake/targets.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(worker)
add_subdirectory(grammar)
add_subdirectory(scheduler)

include(cmake/install.cmake)
include(cmake/package.cmake)

if(CISTERN_TESTS OR CISTERN_FUZZ)
  enable_testing()
  add_subdirectory(tests)
endif()

if(CISTERN_SANITIZE)
  include(cmake/unity.cmake)
  cistern_group_sources(${PROJECT_SOURCE_DIR})
endif()
