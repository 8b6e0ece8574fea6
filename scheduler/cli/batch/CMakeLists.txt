# From bytes to rows.
cistern_library(cistern_batch_rows SOURCES row.cc row_splitter.cc text_source.cc DEPS cistern_http_json)

# Apart from what runs the rows, so that its tests need no gRPC.
cistern_library(cistern_batch_job
  SOURCES batch_input.cc block_checksums.cc id_book.cc job.cc job_fault.cc output_file.cc
          output_line.cc resume.cc row_id.cc row_writer.cc tally.cc temporary_file.cc
  DEPS cistern_batch_rows)

target_sources(cistern PRIVATE batch_command.cc local_runner.cc remote_runner.cc)
target_link_libraries(cistern PRIVATE cistern_batch_job)
