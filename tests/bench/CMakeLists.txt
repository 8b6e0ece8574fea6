cistern_test_program(ops_bench SOURCES ops_bench.cc DEPS benchmark::benchmark cistern_cpu_backend)
cistern_test_program(scheduler_bench SOURCES scheduler_bench.cc
  DEPS benchmark::benchmark cistern_core)
cistern_test_program(paced_worker SOURCES paced_worker.cc DEPS cistern_worker_service)
cistern_test_program(logits_driver SOURCES logits_driver.cc
  DEPS cistern_cpu_backend cistern_plan cistern_worker_runtime)

# The ceilings are the hardware's, so this one program is compiled for the CPU that builds it.
cistern_test_program(machine_ceilings SOURCES machine_ceilings.cc DEPS cistern_worker_runtime)
target_compile_options(machine_ceilings PRIVATE -O3 -march=native -ffp-contract=fast)

if(CISTERN_HAS_CUDA)
  cistern_test_program(cuda_ops_bench SOURCES cuda_ops_bench.cc cuda_read.cu
    DEPS cistern_cuda_backend)
endif()
