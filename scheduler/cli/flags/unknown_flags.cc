#include "scheduler/cli/flags/unknown_flags.h"

#include <absl/strings/ascii.h>
#include <fmt/core.h>

#include <algorithm>
#include <string_view>

namespace cistern {
namespace {

// Every command that loads a model has this flag.
constexpr const char* kAnyModelFlag = "--memory";

struct VllmFlag {
  std::string_view name;
  const char* ours;  // The flag that does its job, if there is one.
  std::string_view advice;
};

constexpr std::string_view kAlwaysOn = "leave it out, as that is always on";
constexpr std::string_view kForWorkers = "with the address of a cistern-worker for each rank";
constexpr std::string_view kNoPipeline = "as layers are not split into stages";
constexpr std::string_view kNoReplicas = "start one server for each copy of the model";

constexpr VllmFlag kVllmFlags[] = {
    {"--model", nullptr, "name the model with no flag, straight after the command"},
    {"--download-dir", nullptr, "set HF_HUB_CACHE"},
    {"--hf-token", nullptr, "set HF_TOKEN"},
    {"--trust-remote-code", nullptr, "leave it out, as no model's own code is ever run"},
    {"--load-format", nullptr, "leave it out, as the format follows from the model's files"},
    {"--tokenizer", nullptr, "put the tokenizer's files in the model's folder"},
    {"-q", "--quantization", ""},
    {"--hf-overrides", nullptr, "edit config.json in a copy of the model's folder"},
    {"--override-generation-config", nullptr,
     "edit generation_config.json in a copy of the model's folder"},

    {"--gpu-memory-utilization", "--gpu-memory", "which takes a size such as 72GiB"},
    {"--device-memory-utilization", "--gpu-memory", "which takes a size such as 72GiB"},
    {"--kv-cache-memory-bytes", "--kv-cache-tokens", "or bound the whole server with --memory"},
    {"--num-gpu-blocks-override", "--kv-cache-tokens", "at 16 tokens a block"},
    {"--block-size", nullptr, "leave it out, as a block always has 16 tokens"},
    {"--max-num-queued-reqs", "--max-queued-requests", ""},
    {"--no-enable-prefix-caching", "--no-prefix-cache", ""},
    {"--enable-prefix-caching", nullptr, "leave it out, as that is the default"},
    {"--enable-chunked-prefill", nullptr, kAlwaysOn},
    {"--enable-sleep-mode", nullptr, kAlwaysOn},

    {"-tp", "--tensor-parallel-size", ""},
    {"--pipeline-parallel-size", "--tensor-parallel-size", kNoPipeline},
    {"-pp", "--tensor-parallel-size", kNoPipeline},
    {"--data-parallel-size", nullptr, kNoReplicas},
    {"-dp", nullptr, kNoReplicas},
    {"--device-ids", nullptr, "set CUDA_VISIBLE_DEVICES"},
    {"--distributed-executor-backend", "--workers", kForWorkers},
    {"--nnodes", "--workers", kForWorkers},
    {"--node-rank", "--workers", kForWorkers},
    {"--master-addr", "--workers", kForWorkers},

    {"--port", "--http-port", ""},
    {"--api-key", "--api-key-file", "as other users can read a command line"},
    {"--ssl-certfile", "--tls-cert", ""},
    {"--ssl-keyfile", "--tls-key", ""},
    {"--ssl-ca-certs", "--tls-client-ca", ""},
    {"--ssl-cert-reqs", "--tls-client-ca", "which makes every client show a certificate"},
    {"--shutdown-timeout", "--drain-timeout", ""},
};

std::string Explain(const std::string& flag,
                    const std::function<bool(const std::string&)>& has_flag) {
  std::string dashed = flag;  // vLLM also takes --max_model_len.
  std::ranges::replace(dashed, '_', '-');
  if (dashed != flag && has_flag(dashed)) return fmt::format("{} is spelt {}", flag, dashed);

  const VllmFlag* known = std::ranges::find(kVllmFlags, dashed, &VllmFlag::name);
  if (known == std::end(kVllmFlags) ||
      !has_flag(known->ours != nullptr ? known->ours : kAnyModelFlag)) {
    return flag + " is not a flag of this command";
  }
  if (known->ours == nullptr) return fmt::format("{} is vLLM's flag: {}", flag, known->advice);
  return fmt::format("{} is vLLM's flag: use {}{}{}", flag, known->ours,
                     known->advice.empty() ? "" : ", ", known->advice);
}

}  // namespace

std::string ExplainUnknownFlags(std::span<const std::string> words,
                                const std::function<bool(const std::string&)>& has_flag) {
  std::string lines;
  for (const std::string& word : words) {
    const size_t name = word.find_first_not_of('-');
    if (name == 0 || name == std::string::npos || !absl::ascii_isalpha(word[name])) continue;
    lines += Explain(word.substr(0, word.find('=')), has_flag) + ".\n";
  }
  return lines;
}

}  // namespace cistern
