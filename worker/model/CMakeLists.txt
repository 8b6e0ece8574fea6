cistern_library(cistern_worker_model
  SOURCES convert.cc decoder.cc weight_loader.cc
  DEPS absl::function_ref cistern_model_spec)
