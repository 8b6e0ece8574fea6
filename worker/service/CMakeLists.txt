cistern_library(cistern_worker_service
  SOURCES initializer.cc ping.cc step_stream.cc token_gate.cc worker_flags.cc worker_main.cc
          worker_server.cc
  DEPS cistern_rpc cistern_worker_proto cistern_worker_runtime)
set_source_files_properties(worker_main.cc
  PROPERTIES COMPILE_DEFINITIONS CISTERN_VERSION="${PROJECT_VERSION}")

add_executable(cistern-worker cpu_main.cc)
target_link_libraries(cistern-worker PRIVATE cistern_cpu_backend cistern_worker_service)

if(CISTERN_HAS_CUDA)
  add_executable(cistern-worker-cuda cuda_main.cc)
  target_link_libraries(cistern-worker-cuda PRIVATE cistern_cuda_backend cistern_worker_service)
endif()
