#pragma once

#include <grpc/support/log.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace cistern {

// gRPC writes a line to stderr for every handshake that fails and every header that it cannot
// parse, which any peer can cause. This drops those lines, unless GRPC_VERBOSITY asks for its log.
inline void KeepPeerErrorsOutOfGrpcLog() {
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
  gpr_set_log_function([](gpr_log_func_args* line) {
    const std::string_view file = line->file;
    const auto is_in = [file](std::string_view part) {
      return file.find(part) != std::string_view::npos;
    };
    const bool is_of_peer = is_in("/tsi/") || is_in("/security/") || is_in("/chttp2/");
    if (is_of_peer && !std::string_view(line->message).starts_with("assertion failed")) return;
    std::fprintf(stderr, "gRPC: %s:%d: %s\n", line->file, line->line, line->message);
  });
}

}  // namespace cistern
