# Turns an input's bytes into rows.
cistern_library(cistern_batch_rows
  SOURCES input/row.cc input/row_splitter.cc input/text_decoder.cc input/text_source.cc
  DEPS cistern_batch_request)

# The job is separate from the runners, so that its tests need no gRPC.
cistern_library(cistern_batch_job
  SOURCES job.cc job_fault.cc progress_meter.cc temporary_file.cc input/batch_input.cc
          input/block_checksums.cc input/custom_id_index.cc output/output_file.cc
          output/output_line.cc output/resume.cc output/row_id.cc output/row_writer.cc
  DEPS cistern_batch_rows PkgConfig::xxhash)

cistern_library(cistern_batch_runners
  SOURCES local_runner.cc remote_runner.cc
  DEPS cistern_batch_job cistern_client cistern_server)
