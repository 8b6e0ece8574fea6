cistern_test(plan_test SOURCES plan_test.cc gpu_plan_test.cc DEPS cistern_plan cistern_test_support)

add_subdirectory(batch)
