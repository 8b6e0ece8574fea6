cistern_library(cistern_server
  SOURCES hosted_model.cc planned_model.cc model_hash.cc named_method.cc shutdown.cc this_process.cc
  DEPS cistern_grammar_client cistern_hub cistern_plan cistern_worker_client)
