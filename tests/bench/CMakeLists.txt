add_executable(ops_bench ops_bench.cc)
target_link_libraries(ops_bench PRIVATE benchmark::benchmark cistern_cpu_backend)

add_executable(scheduler_bench scheduler_bench.cc)
target_link_libraries(scheduler_bench PRIVATE benchmark::benchmark cistern_core)

add_executable(paced_worker paced_worker.cc)
target_link_libraries(paced_worker PRIVATE cistern_worker_service)

# The ceilings are the hardware's, so this one program is compiled for the CPU that builds it.
add_executable(machine_ceilings machine_ceilings.cc)
target_compile_options(machine_ceilings PRIVATE -O3 -march=native -ffp-contract=fast)
target_link_libraries(machine_ceilings PRIVATE cistern_worker_runtime)

set_target_properties(machine_ceilings ops_bench paced_worker scheduler_bench
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)

if(CISTERN_HAS_CUDA)
  add_executable(cuda_ops_bench cuda_ops_bench.cc cuda_read.cu)
  target_link_libraries(cuda_ops_bench PRIVATE cistern_cuda_backend)
  set_target_properties(cuda_ops_bench
    PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
