cistern_test(plan_test
  SOURCES connection_limits_test.cc gpu_plan_test.cc plan_test.cc
  DEPS cistern_plan cistern_test_support)
