#pragma once

#include <grpc/support/log.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace cistern {

// gRPC writes a line to stderr for every handshake that fails, which any peer can cause, and waits
// if stderr is full. This drops those lines, unless GRPC_VERBOSITY asks for gRPC's log.
inline void QuietenTlsLog() {
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
  gpr_set_log_function([](gpr_log_func_args* line) {
    const std::string_view file = line->file;
    const bool is_of_tls = file.find("/tsi/") != std::string_view::npos ||
                           file.find("/security/") != std::string_view::npos;
    if (is_of_tls && !std::string_view(line->message).starts_with("assertion failed")) return;
    std::fprintf(stderr, "gRPC: %s:%d: %s\n", line->file, line->line, line->message);
  });
}

}  // namespace cistern
