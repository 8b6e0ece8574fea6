cistern_library(cistern_tcp SOURCES tcp.cc DEPS cistern_common)
cistern_library(cistern_security
  SOURCES access.cc key_file.cc tls.cc tls_memory.cc
  DEPS cistern_common absl::strings OpenSSL::SSL)

add_subdirectory(grpc)
add_subdirectory(http)
