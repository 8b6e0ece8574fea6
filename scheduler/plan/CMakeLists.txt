cistern_library(cistern_plan
  SOURCES arithmetic.cc byte_size.cc choose_device.cc connection_limits.cc gpu.cc
          grammar_room.cc machine.cc memory_parts.cc plan_memory.cc planner.cc print_plan.cc
          weight_formats.cc
  DEPS cistern_engine cistern_grpc_api cistern_model_spec cistern_worker_client)
