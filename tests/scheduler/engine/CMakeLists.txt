cistern_test(engine_test
  SOURCES grammars_test.cc step_loop_test.cc request/byte_budget_test.cc request/request_charge_test.cc
          request/choice_reader_test.cc request/reply_check_test.cc request/validator_test.cc
          telemetry/metrics_test.cc
  DEPS cistern_engine cistern_test_support)

cistern_test(validator_memory_test
  SOURCES request/validator_memory_test.cc
  DEPS cistern_dialects cistern_heap_use cistern_test_support)
