#include "scheduler/dialects/status_json.h"

#include <cstdint>

namespace cistern {

void WriteStatus(JsonWriter& json, const ServerStatus& status) {
  json.Key("state").String(NameOf(status.state));
  json.Key("epoch").Int(static_cast<int64_t>(status.epoch.value()));
  json.Key("steps").Int(static_cast<int64_t>(status.num_steps));
  json.Key("requests").BeginObject().Key("running").Int(status.num_requests_running);
  json.Key("waiting").Int(status.num_requests_waiting).EndObject();

  const BlockCounts& blocks = status.blocks;
  json.Key("blocks").BeginObject().Key("total").Int(blocks.total()).Key("free").Int(blocks.free);
  json.Key("cached").Int(blocks.cached).Key("in_use").Int(blocks.in_use);
  json.Key("releasing").Int(blocks.releasing).EndObject();

  json.Key("request_memory").BeginObject().Key("total").Int(status.request_memory_total_bytes);
  json.Key("used").Int(status.request_memory_used_bytes).EndObject();

  json.Key("workers").BeginArray();
  for (int rank = 0; const WorkerState& worker : status.workers) {
    json.BeginObject().Key("rank").Int(rank++).Key("pid").Int(worker.pid);
    json.Key("device").String(worker.device).Key("sequences").Int(worker.num_sequences);
    json.Key("blocks_held").Int(worker.num_blocks_held).EndObject();
  }
  json.EndArray();

  const GrammarState& grammars = status.grammars;
  json.Key("grammars").BeginObject().Key("pid").Int(grammars.pid);
  json.Key("requests").Int(grammars.num_requests).Key("matchers").Int(grammars.num_matchers);
  json.Key("cached").Int(grammars.num_cached).Key("cached_bytes").Int(grammars.cached_bytes);
  json.EndObject();
}

}  // namespace cistern
