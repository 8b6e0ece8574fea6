// The flags that choose a model, size its memory and supervise its workers.
#pragma once

#include <CLI/CLI.hpp>
#include <set>
#include <string>
#include <vector>

#include "common/model/quantized/quant_policy.h"
#include "common/rpc/worker_address.h"
#include "scheduler/cli/flags/kinds.h"
#include "scheduler/cli/plan_command.h"
#include "scheduler/server/hosted_model.h"

namespace cistern {

inline void AddDeviceFlags(CLI::App& command, ModelFlags& flags) {
  SizingFlags& sizing = flags.sizing;
  AddChoice(command, "--device", flags.device,
            {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
            "Where to compute [auto: a GPU, if there is one that suits]");
  AddChoice(command, "--dtype", sizing.dtype,
            {{"auto", std::nullopt},
             {"bfloat16", DType::kBf16},
             {"float16", DType::kF16},
             {"float32", DType::kF32}},
            "Of the activations in matrix products [auto: the device's fastest for the model]");
  AddCount(command, "--threads", sizing.num_threads, 1024,
           "Threads that compute, for each rank [its share of the CPU quota]");
  AddSize(command, "--gpu-memory", sizing.gpu_memory_bytes, 1, kNoLimit,
          "For all that a worker has on its GPU [what is free on it]");
  AddSize(command, "--gpu-library-memory", sizing.gpu_library_bytes, 1, 1024 * kGiB,
          "The part of that for cuBLAS, kernels' code and graphs [1GiB, or 2GiB with NCCL]");
  AddSize(command, "--host-library-memory", sizing.host_library_bytes, 1, 1024 * kGiB,
          "What those may take of --memory, for each GPU [512MiB, or 1GiB with NCCL]");
  command.add_flag("--enforce-eager", sizing.enforce_eager, "Use no CUDA graphs");
  command.add_flag("--batch-invariant", sizing.batch_invariant,
                   "The same bits in any batch, as always on the CPU");
}

// vLLM's scripts name a quantised checkpoint's method with this flag. `fp8` may be meant either
// way.
inline void AddQuantizationFlag(CLI::App& command, SizingFlags& sizing) {
  const auto set = [&sizing](const std::string& value) {
    using enum Quantization;
    for (const Quantization each : {kNone, kInt8, kInt4, kFp8}) {
      if (value != NameOf(each)) continue;
      sizing.quantization = each;
      if (each != kFp8) return;
    }
    const std::set<std::string> methods = {
        "awq",        "awq_marlin",         "gptq", "gptq_marlin", "fp8",
        "fbgemm_fp8", "compressed-tensors", "gguf"};
    if (!methods.contains(value)) {
      throw CLI::ValidationError("--quantization", "takes none, int8, int4 or fp8");
    }
    sizing.named_method = value;
  };
  command
      .add_option_function<std::string>("--quantization", set,
                                        "Quantise a 16- or 32-bit checkpoint as it loads [none]")
      ->type_name("{none,int8,int4,fp8}");
}

inline void AddKvFormatFlag(CLI::App& command, KvFormat& format) {
  constexpr const char* kName = "--kv-cache-dtype";
  AddChoice(command, kName, format,
            {{"auto", KvFormat::kF16},
             {"f32", KvFormat::kF32},
             {"int8", KvFormat::kInt8},
             {"fp8", KvFormat::kFp8},
             {"fp8_e4m3", KvFormat::kFp8}},
            "auto is 16 bits; int8 is more accurate than fp8");
  const auto refuse_e5m2 = [](const std::string& name) -> std::string {
    return name == "fp8_e5m2" ? "fp8_e5m2 is not supported: use int8 or fp8, of the same size" : "";
  };
  // A transform runs before the check of the choices.
  command.get_option(kName)->transform(CLI::Validator(refuse_e5m2, ""));
}

inline void AddRankFlags(CLI::App& command, ModelFlags& flags) {
  AddCount(command, "--tensor-parallel-size", flags.sizing.num_ranks, kMaxRanks,
           "Ranks to split the model over, each a worker process [1]");
  const auto is_address = [](const std::string& address) -> std::string {
    return IsUnixAddress(address) || HostOf(address) ? "" : "takes HOST:PORT or unix:PATH";
  };
  command
      .add_option("--workers", flags.remote_workers,
                  "Attach to these cistern-worker processes, one a rank, and start none")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(is_address)
      ->type_name("ADDR,...");
}

// Makes the checks and choices that depend on more than one flag.
inline void SettleModelFlags(const CLI::App& command, ModelFlags& flags) {
  if (flags.device == Device::kCpu && flags.sizing.gpu_memory_bytes) {
    throw CLI::ValidationError("--gpu-memory", "cannot go with --device cpu");
  }
  if (flags.sizing.kv_format == KvFormat::kF32 &&
      flags.sizing.dtype.value_or(DType::kF32) != DType::kF32) {
    throw CLI::ValidationError("--kv-cache-dtype", "f32 goes only with --dtype auto or float32");
  }
  const std::vector<std::string>& workers = flags.remote_workers;
  if (workers.empty()) return;
  const int num_workers = static_cast<int>(workers.size());
  if (command.count("--tensor-parallel-size") > 0 && flags.sizing.num_ranks != num_workers) {
    throw CLI::ValidationError("--tensor-parallel-size", "is not the number of --workers");
  }
  if (num_workers > kMaxRanks || std::set(workers.begin(), workers.end()).size() < workers.size()) {
    throw CLI::ValidationError("--workers",
                               fmt::format("takes up to {} different addresses", kMaxRanks));
  }
  flags.sizing.num_ranks = num_workers;
  flags.sizing.ranks_are_remote = true;
}

inline void AddModelFlags(CLI::App& command, ModelFlags& flags) {
  SizingFlags& sizing = flags.sizing;
  command.add_option("model", flags.model, "A folder, a GGUF file or a hub id")
      ->capture_default_str();
  command.add_option("--revision", flags.revision, "A branch, tag or commit on the hub");

  AddSize(command, "--memory", sizing.memory_bytes, 1, kNoLimit,
          "For the scheduler and its workers together, such as 1GiB [the cgroup's limit]");
  AddCount(command, "--kv-cache-tokens", sizing.kv_cache_tokens, kMaxTokens,
           "Fix the pool's size [what the budget leaves]");
  AddKvFormatFlag(command, sizing.kv_format);
  AddQuantizationFlag(command, sizing);
  AddCount(command, "--max-model-len", sizing.max_model_len, kMaxTokens,
           "Tokens in a prompt and its answer [the model's, or what the pool holds]");
  AddCount(command, "--max-num-seqs", sizing.max_num_seqs, 1 << 14, "Sequences in one step [256]");
  AddCount(command, "--max-num-batched-tokens", sizing.max_num_batched_tokens, 1 << 17,
           "Tokens in one step [512, or 2048 on a GPU]");
  command.add_flag("--no-prefix-cache", flags.no_prefix_cache, "Share no blocks between requests");
  AddDeviceFlags(command, flags);
  AddRankFlags(command, flags);
  command.parse_complete_callback([&] { SettleModelFlags(command, flags); });

  AddSize(command, "--max-request-bytes", sizing.max_request_bytes, kSmallBodyBytes, kGiB,
          "The largest HTTP body or gRPC message [4MiB]");
  AddSize(command, "--request-memory", sizing.request_memory_bytes, kSmallBodyBytes, kNoLimit,
          "For the tokens and unread output of accepted requests [48MiB]");
  AddCount(command, "--max-queued-requests", sizing.max_queued_requests, kMaxCount,
           "Requests that wait for their first step [4096]");
  AddSize(command, "--grammar-memory", sizing.grammar_bytes, 0, 1024 * kGiB,
          "For the process that enforces schemas and tools; 0 refuses them [by the vocabulary]");
}

inline void AddConnectionFlags(CLI::App& command, SizingFlags& sizing) {
  AddCount(command, "--max-http-connections", sizing.max_http_connections, kMaxCount, "[2048]");
  AddCount(command, "--max-grpc-connections", sizing.max_grpc_connections, kMaxCount, "[256]");
  AddCount(command, "--max-grpc-calls", sizing.max_grpc_calls, kMaxCount,
           "Over all connections [1280]");
}

inline void AddPlanFlags(CLI::App& command, PlanFlags& flags) {
  AddModelFlags(command, flags.model);
  AddConnectionFlags(command, flags.model.sizing);
  command.add_flag("--tls", flags.model.sizing.tls, "Plan for a server with --tls-cert");
  command.add_flag("--json", flags.json, "Print JSON, with sizes in bytes");
}

inline void AddSupervisionFlags(CLI::App& command, HostFlags& flags) {
  const CLI::Validator is_timeout = CLI::Range(0.01, 86400.0).description("");
  command
      .add_option("--step-timeout", flags.step_timeout_seconds,
                  "Seconds after which a step restarts the workers [300, or 60 on a GPU]")
      ->check(is_timeout);
  command
      .add_option("--recovery-timeout", flags.recovery_timeout_seconds,
                  "Seconds to go on trying to get the workers back [600]")
      ->check(is_timeout);

  WorkerCredentials& files = flags.worker_credential_files;
  const auto add_file = [&](const char* name, std::string& path, const char* help) {
    return AddFile(command, name, path, help)->needs("--workers");
  };
  add_file("--worker-token-file", files.token, "The token that the workers ask for");
  CLI::Option* certificate =
      add_file("--worker-tls-cert", files.certificate, "To show the workers");
  CLI::Option* key = add_file("--worker-tls-key", files.key, "That certificate's key");
  CLI::Option* ca = add_file("--worker-tls-ca", files.peer_ca, "What signed the workers' own");
  certificate->needs(key);
  key->needs(ca);
  ca->needs(certificate);
}

inline void AddHostFlags(CLI::App& command, HostFlags& flags) {
  AddModelFlags(command, flags.model);
  AddSupervisionFlags(command, flags);
  command.add_option("--served-model-name", flags.model.served_name, "What clients call the model");
  command.add_option("--chat-template", flags.model.chat.override_template,
                     "A Jinja file, or the template itself, in place of the model's");
  command.add_option("--tool-call-parser", flags.model.chat.tool_call_parser,
                     "How the model writes tool calls [auto: as its chat template does]");
  command.add_option("--reasoning-parser", flags.model.chat.reasoning_parser,
                     "How it marks its reasoning; none leaves that in the answer [auto]");
  command.add_flag("--allow-special-tokens-in-chat", flags.model.chat.allow_special_tokens,
                   "Let marker text in a message become a special token");
  command.add_flag("--ignore-unknown-fields", flags.model.ignore_unknown_fields,
                   "Drop request fields that Cistern does not know, and do not refuse them");
}

}  // namespace cistern
