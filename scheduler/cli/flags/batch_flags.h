// The flags of `cistern batch`.
#pragma once

#include <absl/strings/numbers.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "scheduler/batch/input/text_decoder.h"
#include "scheduler/cli/batch_command.h"
#include "scheduler/cli/flags/client_flags.h"
#include "scheduler/cli/flags/model_flags.h"

namespace cistern {

inline void AddRowFlags(CLI::App& command, BatchFlags& flags) {
  command
      .add_option("-i,--input,--input-file", flags.input,
                  "JSON Lines, or a prompt a line in a .txt file; - is stdin")
      ->required()
      ->type_name("FILE");
  command
      .add_option("-o,--output,--output-file", flags.output,
                  "JSON Lines; an existing one is resumed; - is stdout")
      ->required()
      ->type_name("FILE");
  AddChoice<std::optional<InputFormat>>(
      command, "--input-format", flags.input_format,
      {{"json", InputFormat::kJson}, {"text", InputFormat::kText}}, "[by the input's extension]");
  const auto is_encoding = [](const std::string& name) {
    return std::string(MessageOf(TextDecoder::Open(name).status()));
  };
  command
      .add_option("--encoding", flags.encoding,
                  "Of an input without a byte order mark, such as windows-1252 [UTF-8]")
      ->check(is_encoding)
      ->type_name("NAME");
  command.add_flag("--overwrite", flags.overwrite, "Replace the output, and do not resume");

  const auto is_temperature = [](const std::string& text) -> std::string {
    double value = 0;
    return absl::SimpleAtod(text, &value) && value >= 0 && std::isfinite(value)
               ? ""
               : "must be a number, and not negative";
  };
  // CLI11 would read 010 as eight, and a seed that is too large as the largest.
  const auto set_seed = [&flags](const std::string& text) {
    if (absl::SimpleAtoi(text, &flags.seed.emplace())) return;
    throw CLI::ValidationError("--seed", "must be a whole number from 0 to 2^64 - 1");
  };
  command.add_option("--max-tokens", flags.max_tokens, "For rows without their own")
      ->check(CLI::Range(0, kMaxTokens).description(""))
      ->type_name("N");
  command.add_option("--temperature", flags.temperature, "Likewise; 0 is greedy")
      ->check(is_temperature);
  command
      .add_option_function<std::string>("--seed", set_seed,
                                        "Makes a seed for each row without one [random]")
      ->type_name("N");
}

inline void AddBatchFlags(CLI::App& command, BatchFlags& flags) {
  AddRowFlags(command, flags);

  command.option_defaults()->group("With a running server");
  AddClientFlags(command, flags.client);
  CLI::Option* server = command.get_option("--server")->default_str("");
  command
      .add_option("--retry-timeout", flags.retry_timeout_seconds,
                  "Seconds to go on trying while it takes no row [600]")
      ->check(CLI::Range(0.0, 1e9).description(""));
  const size_t first_host_flag = command.get_options().size();

  command.option_defaults()->group("With a model of its own");
  AddHostFlags(command, flags);

  // CLI11's own `excludes` would say so beside every flag in the help.
  server->each([&command, &flags, first_host_flag](const std::string& /*address*/) {
    flags.uses_server = true;
    const std::vector<CLI::Option*> options = command.get_options({});
    for (const CLI::Option* option : std::span(options).subspan(first_host_flag)) {
      if (option->count() > 0) throw CLI::ValidationError("cannot go with " + option->get_name());
    }
  });
}

}  // namespace cistern
