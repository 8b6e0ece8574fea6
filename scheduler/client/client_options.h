#pragma once

#include <string>

#include "scheduler/api/tls.h"

namespace cistern {

// How to reach a running server.
struct ClientOptions {
  std::string server = "127.0.0.1:50051";  // HOST:PORT of the gRPC listener.
  std::string key_file;                    // Empty: the key, if any, is in CISTERN_API_KEY.

  bool tls = false;             // Each of the next two implies it.
  TlsFiles tls_files;           // Paths. With no authority, the system's are trusted.
  std::string tls_server_name;  // What the server's certificate is for, if not HOST.
};

}  // namespace cistern
