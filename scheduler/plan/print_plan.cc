#include "scheduler/plan/print_plan.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "scheduler/plan/byte_size.h"

namespace cistern {
namespace {

std::string TableOf(const MemoryAccount& account, std::string_view note_without_budget) {
  const auto row = [](std::string_view name, int64_t bytes, std::string_view note) {
    return fmt::format("  {:<17}{:>13}  {}\n", name, FormatMiB(bytes), note);
  };
  std::string table;
  for (const MemoryPart& part : account.parts) table += row(part.name, part.bytes, part.holds);
  return table + row("total", account.total_bytes(),
                     account.budget_bytes ? "of a budget of " + FormatMiB(*account.budget_bytes)
                                          : std::string(note_without_budget));
}

std::string JsonOf(const MemoryAccount& account) {
  std::string parts;
  for (const MemoryPart& part : account.parts) {
    parts += fmt::format(R"({}"{}": {})", parts.empty() ? "" : ", ", part.name, part.bytes);
  }
  return fmt::format(R"({{"total": {}, "parts": {{{}}}}})", account.total_bytes(), parts);
}

std::string JsonOf(const std::vector<MemoryAccount>& accounts) {
  std::string list;
  for (const MemoryAccount& account : accounts)
    list += (list.empty() ? "" : ", ") + JsonOf(account);
  return "[" + list + "]";
}

// A text may quote a GPU's name or a library's complaint, which need not be UTF-8.
std::string JsonOf(const std::vector<std::string>& texts) {
  return nlohmann::json(texts).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string TablesOf(const MemoryPlan& plan) {
  if (plan.devices.empty() && plan.remote_hosts.empty()) {
    return "Memory plan\n" +
           TableOf(plan.host, "set --memory to give the pool all that a budget leaves");
  }
  std::string tables;
  const auto add = [&](std::string_view place, const MemoryAccount& account,
                       std::string_view note) {
    tables += fmt::format("{} {}\n{}", tables.empty() ? "Memory plan, on" : "\nOn", place,
                          TableOf(account, note));
  };
  for (size_t rank = 0; rank < plan.devices.size(); ++rank) {
    add(plan.devices.size() == 1 ? "the GPU" : fmt::format("rank {}'s GPU", rank),
        plan.devices[rank], "");
  }
  for (size_t rank = 0; rank < plan.remote_hosts.size(); ++rank) {
    add(fmt::format("rank {}'s host", rank), plan.remote_hosts[rank], "not under --memory");
  }
  add(plan.remote_hosts.empty() ? "the host" : "the scheduler's host", plan.host,
      "set --memory to bound it");
  return tables;
}

std::string_view InWords(CpuArithmetic arithmetic) {
  switch (arithmetic) {
    case CpuArithmetic::kF32:
      return "f32";
    case CpuArithmetic::kBf16:
      return "bf16";
    case CpuArithmetic::kBf16IfFaster:
      return "bf16 if the CPU has it";
    case CpuArithmetic::kInt8:
      return "int8";
  }
  std::abort();
}

std::string ComputesOn(const Capacity& capacity) {
  const int num_ranks = capacity.num_ranks;
  if (capacity.device == DeviceKind::kCuda) {
    return fmt::format("{} in {}", num_ranks == 1 ? "the GPU" : fmt::format("{} GPUs", num_ranks),
                       NameOf(capacity.activation_dtype));
  }
  return fmt::format(
      "{}{} thread{} in {}", num_ranks == 1 ? "" : fmt::format("{} ranks of ", num_ranks),
      capacity.num_threads, capacity.num_threads == 1 ? "" : "s", InWords(capacity.cpu_arithmetic));
}

}  // namespace

std::string PlanAsTable(const MemoryPlan& plan) {
  std::string table = TablesOf(plan);
  const Capacity& capacity = plan.capacity;
  const ServingLimits& limits = plan.limits;
  const int num_full_length = capacity.num_blocks / BlocksFor(capacity.max_model_len);
  table += fmt::format(
      "\nThe pool holds {} tokens: {} full-length request{} of {} tokens at once, or more shorter "
      "ones.\nA step takes up to {} sequences and {} tokens, on {}.\n"
      "Clients get {} HTTP connections, {} gRPC calls on {} connections, and bodies of {}.\n",
      plan.num_kv_cache_tokens(), num_full_length, num_full_length == 1 ? "" : "s",
      capacity.max_model_len, capacity.max_num_seqs, capacity.max_num_batched_tokens,
      ComputesOn(capacity), limits.max_http_connections, limits.max_grpc_calls,
      limits.max_grpc_connections, FormatMiB(limits.max_request_bytes));
  return table;
}

std::string PlanAsJson(const MemoryPlan& plan, const std::vector<std::string>& assumptions) {
  const std::string remote_hosts =
      plan.remote_hosts.empty() ? "" : R"(, "remote_hosts": )" + JsonOf(plan.remote_hosts);
  return fmt::format(R"({{"kv_cache_tokens": {}, "block_size": {}, "max_model_len": {}, )"
                     R"("host": {}, "devices": {}{}, "assumptions": {}, "notices": {}}})"
                     "\n",
                     plan.num_kv_cache_tokens(), kBlockSize, plan.capacity.max_model_len,
                     JsonOf(plan.host), JsonOf(plan.devices), remote_hosts, JsonOf(assumptions),
                     JsonOf(plan.notices));
}

}  // namespace cistern
