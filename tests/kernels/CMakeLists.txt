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
    SOURCES cuda/context_cuts_test.cc cuda/test_device.cc
    DEPS cistern_cuda_backend cistern_op_suite)
  if(NCCL_INCLUDE_DIR)
    target_sources(cuda_kernels_test PRIVATE cuda/nccl_test.cc)
  endif()

  # With the simulator's tensor cores broken, the back end falls back to its plain attention.
  add_test(NAME PlainAttention
           COMMAND cuda_kernels_test --gtest_filter=*AttentionTest*:*Describes*:*WarmUpChangesNoBit*)
  set_tests_properties(PlainAttention PROPERTIES TIMEOUT 300 ENVIRONMENT GPUSIM_BREAK=mma
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${GPUSIM_DIRECTORY})
endif()
