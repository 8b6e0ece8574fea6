# The op suite on the CPU's kernels, once for each way of running them.
add_library(cistern_cpu_suite OBJECT integer_kernel_test.cc matrix_kernel_test.cc test_device.cc)
target_link_libraries(cistern_cpu_suite PUBLIC cistern_op_suite)
cistern_use_headers(cistern_cpu_suite cistern_headers)

# On the instructions that this CPU has.
cistern_test(kernels_test OPTIMIZED
  SOURCES real_cpus.cc thread_pool_test.cc
  DEPS cistern_cpu_backend cistern_cpu_suite cistern_op_suite)

# On AVX-512, its BF16 and AMX, whatever this CPU has: headers in imitation/ stand in for theirs.
get_target_property(backend_sources cistern_cpu_backend SOURCES)
list(REMOVE_ITEM backend_sources gloo_communicator.cc)
list(TRANSFORM backend_sources PREPEND ${PROJECT_SOURCE_DIR}/kernels/cpu/)
cistern_test(imitated_kernels_test OPTIMIZED
  SOURCES ${backend_sources} imitation/hwy/highway.cc imitation/imitated_cpus.cc without_gloo.cc
  DEPS cistern_cpu_suite cistern_op_suite)
target_include_directories(imitated_kernels_test BEFORE PRIVATE imitation)
target_compile_options(imitated_kernels_test PRIVATE -Wno-psabi)
