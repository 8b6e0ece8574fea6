cistern_library(cistern_worker_model
  SOURCES convert.cc decoder.cc part_loader.cc weight_loader.cc
  DEPS absl::function_ref cistern_model_spec)
