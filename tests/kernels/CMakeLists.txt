# The op suite is compiled once, and linked with each device's definition of test_device.h.
add_library(cistern_op_suite OBJECT
  attention_reference.cc attention_test.cc backend_fixture.cc coded_attention_test.cc
  dense_ops_test.cc host_tensor.cc
  quantized_matrix.cc quantized_ops_test.cc sampling_reference.cc sampling_test.cc scoring_test.cc
  step_test.cc)
target_link_libraries(cistern_op_suite PUBLIC absl::function_ref cistern_common GTest::gtest)
cistern_use_headers(cistern_op_suite cistern_headers)

add_subdirectory(cpu)

if(CISTERN_HAS_CUDA)
  gpusim_test(cuda_kernels_test
    SOURCES cuda/context_cuts_test.cc cuda/quantized_paths_test.cc cuda/refusals_test.cc
            cuda/test_device.cc
    DEPS cistern_cuda_backend cistern_op_suite)
  if(NCCL_INCLUDE_DIR)
    target_sources(cuda_kernels_test PRIVATE cuda/nccl_test.cc)
  endif()

  # With the simulator's tensor cores broken, the back end falls back to its plain attention.
  add_test(NAME PlainAttention
           COMMAND cuda_kernels_test
                   --gtest_filter=*AttentionTest*:*Describes*:*WarmUpChangesNoBit*-*Coded*.Bits*)
  set_tests_properties(PlainAttention PROPERTIES TIMEOUT 300 ENVIRONMENT GPUSIM_BREAK=mma
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${GPUSIM_DIRECTORY})

  # quantized_paths_test(name filter environment...)
  function(quantized_paths_test name filter)
    add_test(NAME ${name} COMMAND cuda_kernels_test --gtest_filter=*QuantizedPaths*${filter})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${ARGN}"
      ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${GPUSIM_DIRECTORY})
  endfunction()
  quantized_paths_test(Fp8Products -*Fused*:*Slabs* GPUSIM_KIND=ada)
  quantized_paths_test(WrongFp8Products StartUp*:*Fp8Rounds* GPUSIM_KIND=ada GPUSIM_BREAK=fp8)
  quantized_paths_test(MissingFp8Products Fp8Rounds* GPUSIM_KIND=ada GPUSIM_BREAK=fp8-columns)
  quantized_paths_test(WrongFusedProducts StartUp*:*RowFactors*:*QuantizedOps*Bands* GPUSIM_BREAK=mma)

  foreach(fault sqrt prmt f32-sums)
    add_test(NAME Refusals.${fault} COMMAND cuda_kernels_test --gtest_filter=*RefusalsTest*)
    set_tests_properties(Refusals.${fault} PROPERTIES TIMEOUT 300 ENVIRONMENT GPUSIM_BREAK=${fault}
      ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${GPUSIM_DIRECTORY})
  endforeach()
endif()
