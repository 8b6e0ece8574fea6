// `status`, `flush`, `sleep` and `wake`.
#include <string>

#include "scheduler/api/grpc/status_codec.h"
#include "scheduler/cli/client_commands.h"
#include "scheduler/cli/print.h"
#include "scheduler/client/server_client.h"
#include "scheduler/dialects/status_json.h"
#include "scheduler/plan/byte_size.h"

namespace cistern {
namespace {

std::string AsJson(const ServerStatus& status) {
  JsonWriter json;
  WriteStatus(json.BeginObject(), status);
  return json.EndObject().Take() + '\n';
}

std::string AsTable(const ServerStatus& status) {
  std::string table;
  const auto add_row = [&table](const std::string& name, const std::string& value) {
    table += fmt::format("{:<16}{}\n", name, value);
  };
  const BlockCounts& blocks = status.blocks;
  add_row("state", fmt::format("{} (epoch {}, {} steps)", NameOf(status.state),
                               status.epoch.value(), status.num_steps));
  add_row("requests", fmt::format("{} running, {} waiting", status.num_requests_running,
                                  status.num_requests_waiting));
  add_row("blocks", fmt::format("{} free, {} cached, {} in use, {} releasing, of {}", blocks.free,
                                blocks.cached, blocks.in_use, blocks.releasing, blocks.total()));
  add_row("request memory", fmt::format("{} of {}", FormatMiB(status.request_memory_used_bytes),
                                        FormatMiB(status.request_memory_total_bytes)));
  for (int rank = 0; const WorkerState& worker : status.workers) {
    add_row(fmt::format("worker {}", rank++),
            fmt::format("{} sequences, {} blocks held ({}, pid {})", worker.num_sequences,
                        worker.num_blocks_held, worker.device, worker.pid));
  }
  if (const GrammarState& grammars = status.grammars; grammars.pid != 0) {
    add_row("grammars",
            fmt::format("{} requests, {} matchers, {} cached in {} (pid {})", grammars.num_requests,
                        grammars.num_matchers, grammars.num_cached,
                        FormatMiB(grammars.cached_bytes), grammars.pid));
  } else {
    add_row("grammars", "no process");
  }
  return table;
}

}  // namespace

absl::Status RunStatus(const StatusOptions& options) {
  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options.client));
  ASSIGN_OR_RETURN(const auto reply, client.GetStatus());
  const ServerStatus status = grpc_api::FromProto(reply);
  return Print(options.json ? AsJson(status) : AsTable(status));
}

absl::Status RunFlush(const ClientOptions& options) {
  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options));
  ASSIGN_OR_RETURN(const auto reply, client.FlushCache());
  return Print(fmt::format("flushed {} blocks from the prefix cache\n", reply.freed_blocks()));
}

absl::Status RunSleep(const ClientOptions& options) {
  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options));
  ASSIGN_OR_RETURN(const auto reply, client.Sleep());
  return Print(fmt::format("asleep: freed {}\n", FormatMiB(reply.freed_bytes())));
}

absl::Status RunWake(const ClientOptions& options) {
  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options));
  ASSIGN_OR_RETURN(const auto reply, client.Wake());
  return Print(fmt::format("awake: took back {}\n", FormatMiB(reply.taken_bytes())));
}

}  // namespace cistern
