cistern_test(batch_test SOURCES id_book_test.cc job_test.cc row_splitter_test.cc
             DEPS cistern_batch_job cistern_test_support)
