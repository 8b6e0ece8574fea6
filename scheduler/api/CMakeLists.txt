cistern_library(cistern_tcp
  SOURCES local_peer.cc tcp.cc
  DEPS cistern_common)

cistern_library(cistern_security
  SOURCES access.cc allowed_origins.cc caller.cc key_file.cc socket.cc tls.cc tls_memory.cc
  DEPS cistern_common cistern_tcp absl::strings OpenSSL::SSL)

cistern_library(cistern_batch_request
  SOURCES batch_request.cc
  DEPS cistern_dialects)

add_subdirectory(grpc)
add_subdirectory(http)
