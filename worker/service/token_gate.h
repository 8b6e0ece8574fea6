#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <thread>

#include "common/os/descriptor.h"

namespace cistern {

inline constexpr char kWrongToken[] = "the token is missing or wrong: see --worker-token-file";

// Keeps a connection from the gRPC library until its first call has shown the token, because the
// library buffers whatever it is sent. Any other first call gets UNAUTHENTICATED. It runs on a
// thread of its own, and what a connection sends stays in the kernel's buffer meanwhile.
class TokenGate {
 public:
  // Takes a non-blocking socket from which nothing has been read.
  using Admit = std::function<void(Descriptor connection)>;

  TokenGate(Descriptor listener, std::string_view token, Admit admit);
  ~TokenGate();

 private:
  struct Caller {
    Descriptor socket;  // Invalid once it is admitted or closed.
    size_t bytes_seen = 0;
    bool is_refused = false;
  };

  void Run();
  void Accept();
  void Examine(Caller& caller);
  bool HasToken(std::string_view headers) const;

  const Descriptor listener_;
  const std::string encoded_token_;
  const Admit admit_;
  std::deque<Caller> callers_;  // Oldest first.
  std::jthread thread_;
};

}  // namespace cistern
