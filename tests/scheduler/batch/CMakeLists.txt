cistern_test(batch_test
  SOURCES batch_input_test.cc custom_id_index_test.cc job_test.cc row_splitter_test.cc
  DEPS cistern_batch_job cistern_test_support)

# For the end-to-end tests.
add_library(faulty_file MODULE faulty_file.cc)
set_target_properties(faulty_file PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
