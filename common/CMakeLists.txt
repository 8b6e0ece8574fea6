cistern_library(cistern_common
  SOURCES check.cc field_error.cc json_file.cc quant_row.cc status.cc utf8.cc os/allocator.cc
          os/file.cc os/queued_streams.cc os/system_limits.cc os/tcp_listener.cc
  DEPS absl::cleanup absl::cord absl::flat_hash_map absl::flat_hash_set absl::statusor absl::strings
       fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)

add_subdirectory(grammars)
add_subdirectory(model)
add_subdirectory(rpc)
