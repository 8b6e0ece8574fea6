cistern_library(cistern_bench
  SOURCES load.cc reply_trace.cc report.cc workload.cc
  DEPS cistern_http_json CURL::libcurl)

target_sources(cistern PRIVATE bench_command.cc)
target_link_libraries(cistern PRIVATE cistern_bench)
