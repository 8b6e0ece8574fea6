cistern_library(cistern_worker_runtime
  SOURCES block_accounting.cc host_arena.cc loaded_model.cc mask_inbox.cc range_checks.cc
          sequence_accounting.cc step_runner.cc worker.cc
  DEPS absl::hash cistern_worker_model)
