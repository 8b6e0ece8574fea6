cistern_library(cistern_client_commands
  SOURCES admin_commands.cc server_channel.cc server_client.cc text_commands.cc
  DEPS cistern_grpc_api cistern_http_json cistern_plan)
