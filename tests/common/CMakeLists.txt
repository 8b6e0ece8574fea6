cistern_test(queued_streams_test
  SOURCES os/queued_streams_test.cc
  DEPS cistern_common)

cistern_test_program(list_tensors_driver
  SOURCES model/formats/list_tensors_driver.cc
  DEPS cistern_model_spec cistern_heap_use)
cistern_test_program(dump_weights_driver
  SOURCES model/dump_weights_driver.cc
  DEPS cistern_model_spec)

add_subdirectory(model)
