// The flags of `cistern serve`.
#pragma once

#include <CLI/CLI.hpp>
#include <limits>
#include <string>

#include "scheduler/cli/flags/model_flags.h"
#include "scheduler/cli/serve_command.h"
#include "scheduler/engine/telemetry/metrics.h"

namespace cistern {

inline void AddSecurityFlags(CLI::App& command, SecurityFlags& flags, SizingFlags& sizing) {
  AddFile(command, "--api-key-file", flags.api_key_file, "Keys that may use the model, one a line");
  AddFile(command, "--admin-key-file", flags.admin_key_file,
          "Keys that may also ask for the status, flush, sleep and wake");
  CLI::Option* certificate = AddFile(command, "--tls-cert", flags.tls.certificate,
                                     "Serve both ports over TLS, with this chain in PEM");
  CLI::Option* key = AddFile(command, "--tls-key", flags.tls.key, "That certificate's key");
  certificate->needs(key)->each([&sizing](const std::string&) { sizing.tls = true; });
  key->needs(certificate);
  AddFile(command, "--tls-client-ca", flags.tls.peer_ca,
          "Ask clients for a certificate that this signed")
      ->needs(certificate);
  const auto allow = [&flags](const std::string& list) {
    const absl::Status added = flags.allowed_origins.Add(list);
    if (!added.ok()) throw CLI::ValidationError(std::string(MessageOf(added)));
  };
  command.add_option("--allowed-origins", "Web pages that may use the model, by origin")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->each(allow)
      ->type_name("ORIGIN,...");
}

inline void AddServeFlags(CLI::App& command, ServeFlags& flags) {
  AddHostFlags(command, flags);
  AddConnectionFlags(command, flags.model.sizing);
  const CLI::Validator is_port = CLI::Range(0, 65535).description("");
  const auto is_prefix = [](const std::string& prefix) -> std::string {
    return Metrics::IsValidPrefix(prefix) ? "" : "cannot start a Prometheus metric's name";
  };
  command.add_option("--host", flags.host, "The address to listen on")->capture_default_str();
  command.add_option("--grpc-port", flags.grpc_port, "0 picks a free one")
      ->check(is_port)
      ->capture_default_str();
  command.add_option("--http-port", flags.http_port, "0 picks a free one")
      ->check(is_port)
      ->capture_default_str();
  command
      .add_option("--stall-timeout", flags.stall_timeout_seconds,
                  "Seconds that a client may stall its request or reply [30]")
      ->check(CLI::Range(0.001, 86400.0).description(""));
  command
      .add_option("--drain-timeout", flags.drain_timeout_seconds,
                  "Seconds that live requests have to finish after SIGTERM [25]")
      ->check(CLI::Range(0.0, 86400.0).description(""));
  AddSecurityFlags(command, flags.security, flags.model.sizing);
  AddCount(command, "--stop-with-pid", flags.stop_with_pid, std::numeric_limits<int>::max(),
           "Stop, with no drain, when the process with this id has ended");
  AddChoice(command, "--log-format", flags.log_format,
            {{"text", LogFormat::kText}, {"json", LogFormat::kJson}}, "Of the lines on stderr");
  command.add_option("--metrics-prefix", flags.metrics_prefix, "vllm: suits vLLM's dashboards")
      ->check(is_prefix)
      ->capture_default_str();
}

}  // namespace cistern
