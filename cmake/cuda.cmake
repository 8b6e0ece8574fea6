# Finds the CUDA toolkit. Without one, CISTERN_HAS_CUDA is false and everything else still builds.

set(CISTERN_HAS_CUDA FALSE)
if(NOT CISTERN_CUDA OR CISTERN_SANITIZE)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
if(NOT nvcc_version MATCHES "release 13\\.")
  message(WARNING "${CMAKE_CUDA_COMPILER} is not CUDA 13, so cistern-worker-cuda is not built")
  return()
endif()

# Machine code for A100, Ada, Hopper and both kinds of Blackwell, and PTX for later GPUs and for the
# simulator. A driver refuses the PTX of a toolkit that is newer than itself.
set(CISTERN_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to compile for, if not the usual ones")
set(CMAKE_CUDA_ARCHITECTURES 80 89-real 90-real 100-real 120-real)
if(CISTERN_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${CISTERN_CUDA_ARCHITECTURES})
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
# CMake 3.25.1 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_EXTENSIONS OFF)
find_package(CUDAToolkit REQUIRED)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

# The simulator reads the PTX and its source lines from the binary, so they stay uncompressed.
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--no-compress;-lineinfo;--expt-relaxed-constexpr>")
set(CISTERN_HAS_CUDA TRUE)
