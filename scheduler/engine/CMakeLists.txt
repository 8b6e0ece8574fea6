cistern_library(cistern_engine
  SOURCES byte_budget.cc field_error.cc generation.cc live_request.cc log.cc metrics.cc
          request_charge.cc request_memory.cc request_state.cc sampling_check.cc served_model.cc
          server_status.cc sleep_control.cc step_loop.cc validator.cc work_queue.cc
  DEPS cistern_chat cistern_core cistern_text absl::cord absl::random_random OpenSSL::Crypto
       PkgConfig::prometheus spdlog::spdlog)

# Apart from the engine, so that the engine's tests need no gRPC.
cistern_library(cistern_worker_client
  SOURCES child_process.cc rank_connections.cc supervisor.cc worker_process.cc
  DEPS cistern_engine cistern_rpc)
