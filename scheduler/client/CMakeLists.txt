cistern_library(cistern_client
  SOURCES server_channel.cc server_client.cc
  DEPS cistern_grpc_api)
