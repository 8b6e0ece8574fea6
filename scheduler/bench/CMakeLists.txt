cistern_library(cistern_bench
  SOURCES load.cc reply_trace.cc report.cc workload.cc
  DEPS cistern_json CURL::libcurl)
