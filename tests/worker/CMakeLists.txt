cistern_library(cistern_test_worker
  SOURCES test_worker.cc
  DEPS cistern_cpu_backend cistern_test_support cistern_worker_runtime GTest::gmock)
cistern_use_headers(cistern_test_worker cistern_unoptimized_tests)

cistern_test(worker_test
  SOURCES allocation_guard.cc accounting_test.cc compute_test.cc masks_test.cc memory_test.cc
          quantizer_test.cc ranks_test.cc unlike_layers_test.cc
  DEPS cistern_test_worker)
if(CISTERN_SANITIZE MATCHES "address|thread")
  set_source_files_properties(allocation_guard.cc
    PROPERTIES COMPILE_DEFINITIONS CISTERN_SANITIZER_OWNS_MALLOC)
endif()

cistern_test(worker_service_test
  SOURCES service_test.cc
  DEPS cistern_test_worker cistern_worker_service)
target_compile_definitions(worker_service_test PRIVATE
  CISTERN_WORKER_PATH="$<TARGET_FILE:cistern-worker>")
add_dependencies(worker_service_test cistern-worker)
