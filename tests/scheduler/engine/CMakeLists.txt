cistern_test(engine_test
  SOURCES byte_budget_test.cc request_charge_test.cc step_loop_test.cc validator_test.cc
  DEPS cistern_engine cistern_test_support)
