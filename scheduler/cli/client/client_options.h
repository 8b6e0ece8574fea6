#pragma once

#include <string>

namespace cistern {

// How to reach a running server.
struct ClientOptions {
  std::string server = "127.0.0.1:50051";  // HOST:PORT of the gRPC listener.
};

}  // namespace cistern
