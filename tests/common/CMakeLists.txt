cistern_test(queued_streams_test SOURCES queued_streams_test.cc DEPS cistern_common)

add_executable(list_tensors_driver formats/list_tensors_driver.cc)
target_link_libraries(list_tensors_driver PRIVATE cistern_model_spec cistern_heap_use)
set_target_properties(list_tensors_driver PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
