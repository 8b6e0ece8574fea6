cistern_library(cistern_engine
  SOURCES gguf_generation.cc live_request.cc served_model.cc server_status.cc sleep_control.cc
          step_loop.cc submit.cc work_queue.cc grammars/mask_supply.cc
          request/byte_budget.cc request/choice_reader.cc
          request/generation.cc request/reply_check.cc request/request_charge.cc
          request/request_memory.cc request/request_state.cc request/sampling_check.cc
          request/validator.cc telemetry/log.cc telemetry/metrics.cc
  DEPS cistern_chat cistern_core cistern_reply cistern_text absl::random_random OpenSSL::Crypto
       PkgConfig::prometheus spdlog::spdlog)

cistern_library(cistern_child_process SOURCES workers/child_process.cc DEPS cistern_common)

cistern_library(cistern_grammar_client
  SOURCES grammars/grammar_connection.cc grammars/grammar_process.cc
  DEPS cistern_child_process cistern_engine cistern_grammar_protocol)

# Apart from the engine, so that the engine's tests need no gRPC.
cistern_library(cistern_worker_client
  SOURCES workers/rank_connections.cc workers/supervisor.cc
          workers/worker_process.cc
  DEPS cistern_child_process cistern_engine cistern_rpc)
