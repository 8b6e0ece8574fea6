cistern_library(cistern_worker_model
  SOURCES convert.cc decoder.cc mlp_balance.cc part_loader.cc quantizer.cc weight_loader.cc
  DEPS absl::function_ref cistern_model_spec hwy::hwy)
target_compile_definitions(cistern_worker_model PRIVATE ${CISTERN_HIGHWAY_DEFINITIONS})
