// The flags of the subcommands that talk to a running server.
#pragma once

#include <CLI/CLI.hpp>
#include <array>
#include <string>

#include "scheduler/cli/client_commands.h"
#include "scheduler/cli/flags/kinds.h"

namespace cistern {

inline void AddClientFlags(CLI::App& command, ClientOptions& options) {
  const auto is_no_url = [](const std::string& address) -> std::string {
    return address.starts_with("http://") || address.starts_with("https://")
               ? "give the gRPC port as HOST:PORT, not a URL"
               : "";
  };
  command.add_option("--server", options.server, "HOST:PORT of its gRPC port")
      ->check(is_no_url)
      ->capture_default_str();
  AddFile(command, "--api-key-file,--admin-key-file", options.key_file,
          "Send the first key in this file [$CISTERN_API_KEY]");
  TlsFiles& files = options.tls_files;
  command.add_flag("--tls", options.tls, "Use TLS, which each of the next four implies");
  AddFile(command, "--tls-ca", files.peer_ca,
          "What signed the server's certificate [the system's]");
  CLI::Option* certificate =
      AddFile(command, "--tls-cert", files.certificate, "To show the server");
  CLI::Option* key = AddFile(command, "--tls-key", files.key, "That certificate's key");
  certificate->needs(key);
  key->needs(certificate);
  command.add_option("--tls-server-name", options.tls_server_name,
                     "The name in the server's certificate [the host in --server]");
}

inline void AddStatusFlags(CLI::App& command, StatusOptions& options) {
  AddClientFlags(command, options.client);
  command.add_flag("--json", options.json, "Print JSON");
}

inline void AddConstraintFlags(CLI::App& command, ConstraintOptions& options) {
  const std::array flags{
      command.add_flag("--json-object", options.json_object, "Answer with a JSON object"),
      AddFile(command, "--json-schema", options.json_schema_file,
              "Answer with JSON that matches this schema"),
      command.add_option("--regex", options.regex, "Answer with text that matches this pattern"),
      command.add_option("--choices", options.choices, "Answer with one of these")
          ->delimiter(',')
          ->allow_extra_args(false)
          ->type_name("A,B,..."),
      AddFile(command, "--grammar", options.grammar_file, "Answer in this EBNF grammar")};
  for (CLI::Option* flag : flags) {
    for (CLI::Option* other : flags) {
      if (other != flag) flag->excludes(other);
    }
  }
}

inline void AddChatFlags(CLI::App& command, ChatOptions& options) {
  AddClientFlags(command, options.client);
  SamplingOptions& sampling = options.sampling;
  command.add_option("--system", options.system, "A system message");
  command.add_option("--max-tokens", sampling.max_tokens, "The most to generate");
  sampling.temperature = 0.3;  // At the API's default of 1, a small model soon wanders off.
  command.add_option("--temperature", sampling.temperature, "0 is greedy [0.3]");
  command.add_option("--top-p", sampling.top_p, "Keep the likeliest tokens up to this mass");
  command.add_option("--top-k", sampling.top_k, "Keep this many tokens");
  command.add_option("--min-p", sampling.min_p, "Keep tokens this likely beside the likeliest");
  command.add_option("--repetition-penalty", sampling.repetition_penalty, "1 is none");
  command.add_option("--seed", sampling.seed, "The same seed gives the same answer");
  command.add_option("--stop", sampling.stop, "End at this text; may be repeated")
      ->allow_extra_args(false);
  command.add_flag("--ignore-eos", sampling.ignore_eos, "Go on past the model's end token");
  AddConstraintFlags(command, options.constraint);
  command.add_option("--reasoning-effort", options.reasoning_effort,
                     "none turns reasoning off; other values are for the template");
  command.add_option("--thinking-token-budget", sampling.thinking_token_budget,
                     "The most tokens of reasoning");
  command.parse_complete_callback([&options] {
    const absl::Status usage = CheckUsage(options);
    if (!usage.ok()) throw CLI::ValidationError(std::string(MessageOf(usage)));
  });
}

inline void AddGenerateFlags(CLI::App& command, GenerateOptions& options) {
  command.add_option("prompt", options.prompt, "The text, or - for stdin")->required();
  command.add_flag("--raw", options.raw, "Continue the text, without the chat template");
  AddChatFlags(command, options);
  for (const char* flag : {"--system", "--reasoning-effort", "--thinking-token-budget"}) {
    command.get_option(flag)->excludes("--raw");
  }
}

}  // namespace cistern
