#pragma once

#include <optional>
#include <string>

#include "common/status.h"
#include "scheduler/cli/security_flags.h"
#include "scheduler/engine/telemetry/log.h"
#include "scheduler/server/hosted_model.h"

namespace cistern {

struct ServeFlags : HostFlags {
  std::string host = "127.0.0.1";
  int grpc_port = 50051;
  int http_port = 8000;
  double stall_timeout_seconds = 30;
  double drain_timeout_seconds = 25;
  SecurityFlags security;
  std::optional<int> stop_with_pid;
  LogFormat log_format = LogFormat::kText;
};

// `cistern serve`. After SIGINT or SIGTERM it drains and returns OK. Otherwise it returns why it
// could not go on.
absl::Status RunServe(const ServeFlags& flags);

}  // namespace cistern
