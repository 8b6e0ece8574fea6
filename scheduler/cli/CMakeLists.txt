add_executable(cistern
  admin_commands.cc batch_command.cc bench_command.cc flags/unknown_flags.cc main.cc plan_command.cc
  security_flags.cc serve_command.cc text_commands.cc)
target_link_libraries(cistern PRIVATE
  cistern_batch_runners cistern_bench cistern_client cistern_grpc_api cistern_http_api
  cistern_server CLI11::CLI11)
cistern_use_headers(cistern cistern_headers)

# Optimising CLI11 is slow, but cannot be skipped: the linker keeps one copy of each inline function,
# so the whole program would use this file's slow std::string.
set_source_files_properties(main.cc PROPERTIES
  COMPILE_DEFINITIONS CISTERN_VERSION="${PROJECT_VERSION}" SKIP_PRECOMPILE_HEADERS ON)
