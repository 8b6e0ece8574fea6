// The flags of `cistern bench`.
#pragma once

#include <absl/strings/numbers.h>

#include <CLI/CLI.hpp>
#include <string>

#include "scheduler/cli/bench_command.h"
#include "scheduler/cli/flags/kinds.h"

namespace cistern {

inline void AddLengths(CLI::App& command, const char* name, LengthRange& target, const char* help) {
  const auto set = [name, &target](const std::string& text) {
    const size_t dash = text.find('-');
    const std::string most = dash == std::string::npos ? text : text.substr(dash + 1);
    if (!absl::SimpleAtoi(text.substr(0, dash), &target.least) ||
        !absl::SimpleAtoi(most, &target.most) || target.least < 1 || target.most < target.least ||
        target.most > 16 * kMaxCount) {
      throw CLI::ValidationError(name, "takes a length such as 256, or a range such as 64-512");
    }
  };
  command.add_option_function<std::string>(name, set, help)->type_name("N[-M]");
}

inline void AddBenchFlags(CLI::App& command, BenchFlags& flags) {
  WorkloadOptions& workload = flags.workload;
  command.add_option("--base-url", flags.target.base_url, "Its key is taken from CISTERN_API_KEY")
      ->capture_default_str();
  command.add_option("--tls-ca", flags.target.ca_file, "What signed an https server's certificate")
      ->check(CLI::Validator(CLI::ExistingFile).description(""))
      ->type_name("FILE");
  command.add_option("--model", workload.model, "[the first that the server lists]");
  command.add_flag("--chat", workload.chat, "Use /v1/chat/completions, not /v1/completions");
  AddCount(command, "--num-prompts", flags.num_requests, kMaxCount, "Requests to send [64]");
  AddCount(command, "--max-concurrency", flags.max_concurrency, kMaxCount,
           "Requests that are open at once [16, or any number with --request-rate]");
  const auto is_rate = [](const std::string& text) -> std::string {
    double rate = 0;
    return absl::SimpleAtod(text, &rate) && rate > 0 ? "" : "must be above 0";
  };
  command
      .add_option("--request-rate", workload.requests_per_second,
                  "Requests a second, arriving as a Poisson process")
      ->check(is_rate);
  AddLengths(command, "--input-len", workload.input_tokens, "Tokens in a prompt [256]");
  AddLengths(command, "--output-len", workload.output_tokens, "Tokens to generate [64]");
  command.add_flag("--ignore-eos,!--no-ignore-eos", workload.ignore_eos,
                   "Have the server generate all of them [on]");
  command.add_option("--seed", flags.seed, "Of the prompts, lengths and arrivals [random]");
  command.add_option("--num-warmups", flags.num_warmups, "Short requests to send first [1]")
      ->check(CLI::Range(0, kMaxCount).description(""));
  AddCount(command, "--timeout", flags.target.timeout_seconds, kMaxCount,
           "Seconds after which a request has failed [600]");
  command.add_flag("--json", flags.json, "Print JSON");
}

}  // namespace cistern
