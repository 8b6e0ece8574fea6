add_subdirectory(client)
add_subdirectory(hub)
add_subdirectory(plan)

add_executable(cistern
  flags/unknown_flags.cc hosted_model.cc main.cc model_identity.cc plan_command.cc planned_model.cc
  security_flags.cc serve_command.cc shutdown.cc this_process.cc)
target_link_libraries(cistern PRIVATE
  cistern_client_commands cistern_grpc_api cistern_http_api cistern_hub cistern_plan
  cistern_worker_client CLI11::CLI11)
cistern_use_headers(cistern cistern_headers)
add_subdirectory(batch)
add_subdirectory(bench)

# Optimising CLI11 is slow, but cannot be skipped: the linker keeps one copy of each inline function,
# so the whole program would use this file's slow std::string.
set_source_files_properties(main.cc PROPERTIES
  COMPILE_DEFINITIONS CISTERN_VERSION="${PROJECT_VERSION}" SKIP_PRECOMPILE_HEADERS ON)
