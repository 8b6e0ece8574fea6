cistern_test_program(resolve_model_driver
  SOURCES resolve_model_driver.cc
  DEPS cistern_hub)
