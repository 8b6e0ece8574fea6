set(GPUSIM_DIRECTORY ${PROJECT_BINARY_DIR}/gpusim CACHE INTERNAL "Where the stand-ins are built")

# gpusim_library(name directory SOURCES files... DEPS libraries...)
# A stand-in for NVIDIA's lib<name>.so.13, with the symbols of <directory>/exports.map.
function(gpusim_library name directory)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  set(target gpusim_${name})
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/${directory}/exports.map)
  add_library(${target} SHARED ${ARG_SOURCES})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(${target} PRIVATE ${ARG_DEPS} absl::function_ref)
  # The interpreter's speed is that of its 32-wide loops, which these flags let vectorise. A product
  # of two 16-bit numbers is exact in single precision, so fusing it with a sum changes nothing.
  target_compile_options(${target} PRIVATE -O3 -fno-math-errno -fno-trapping-math
                         -ffp-contract=fast -fno-semantic-interposition)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_compile_options(${target} PRIVATE -march=x86-64-v3 -mtune=skylake)
  endif()
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports}
                      LINKER:-Bsymbolic-functions LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 13
                        LIBRARY_OUTPUT_DIRECTORY ${GPUSIM_DIRECTORY} LINK_DEPENDS ${exports})
endfunction()

gpusim_library(cudart runtime
  SOURCES machine/global_memory.cc machine/multiprocessor.cc machine/shared_memory.cc
          machine/warp.cc
          ptx/async_copy.cc ptx/control.cc ptx/convert.cc ptx/decoder.cc ptx/float.cc
          ptx/integer.cc ptx/matrix.cc ptx/memory.cc ptx/module.cc ptx/select.cc ptx/syntax.cc
          runtime/allocator.cc runtime/counters.cc runtime/device.cc runtime/device_api.cc
          runtime/driver_api.cc runtime/fat_binary.cc runtime/kernels.cc runtime/memory_api.cc
          runtime/settings.cc runtime/stream_api.cc runtime/streams.cc
  DEPS Threads::Threads)
gpusim_library(cublasLt cublaslt
  SOURCES cublaslt/algorithms.cc cublaslt/api.cc cublaslt/gemm.cc
  DEPS gpusim_cudart)
gpusim_library(nvidia-ml nvml SOURCES nvml/api.cc DEPS gpusim_cudart)
set_target_properties(gpusim_nvidia-ml PROPERTIES SOVERSION 1)
add_custom_target(gpusim DEPENDS gpusim_cudart gpusim_cublasLt gpusim_nvidia-ml)

if(NCCL_INCLUDE_DIR)
  gpusim_library(nccl nccl SOURCES nccl/api.cc nccl/mesh.cc DEPS gpusim_cudart)
  target_include_directories(gpusim_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  set_target_properties(gpusim_nccl PROPERTIES SOVERSION 2)
  add_dependencies(gpusim gpusim_nccl)
endif()

# gpusim_test(name [OPTIMIZED] SOURCES files... DEPS libraries...)
# cistern_test for a binary that links NVIDIA's libraries, and that ctest runs on the stand-ins.
function(gpusim_test name)
  cmake_parse_arguments(ARG "OPTIMIZED" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  add_dependencies(${name} gpusim)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS} CUDA::cudart GTest::gmock GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin
                        CUDA_ARCHITECTURES 80)
  if(NOT ARG_OPTIMIZED)
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300
                       ENVIRONMENT RC_PARAMS=seed=1
                       ENVIRONMENT_MODIFICATION
                       LD_LIBRARY_PATH=path_list_prepend:${GPUSIM_DIRECTORY})
endfunction()

add_subdirectory(tests)
