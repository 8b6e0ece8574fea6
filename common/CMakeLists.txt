cistern_library(cistern_common
  SOURCES allocator.cc check.cc file.cc json_file.cc queued_streams.cc status.cc system_limits.cc
          tcp_listener.cc
  DEPS absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::statusor absl::strings fmt::fmt
       nlohmann_json::nlohmann_json Threads::Threads)

add_subdirectory(model)
add_subdirectory(rpc)
