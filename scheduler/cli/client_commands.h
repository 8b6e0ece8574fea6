// The subcommands that talk to a running server. Each writes its result to stdout, and returns a
// one-line error for the caller to print.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"
#include "scheduler/client/client_options.h"

namespace cistern {

// Whatever is unset is left to the server.
struct SamplingOptions {
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<uint64_t> seed;
  std::optional<int> thinking_token_budget;
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

// What each answer must look like. At most one is set.
struct ConstraintOptions {
  bool json_object = false;
  std::string json_schema_file;
  std::optional<std::string> regex;
  std::vector<std::string> choices;
  std::string grammar_file;
};

struct ChatOptions {
  ClientOptions client;
  SamplingOptions sampling;
  ConstraintOptions constraint;
  std::string reasoning_effort;
  std::optional<std::string> system;  // A system message to start with.
};

struct GenerateOptions : ChatOptions {
  std::string prompt;  // "-" reads it from stdin.
  bool raw = false;    // Continue the text as it is, even if the model has a chat template.
};

struct StatusOptions {
  ClientOptions client;
  bool json = false;
};

// Refuses, by the name of its flag, a value that no server would take.
absl::Status CheckUsage(const ChatOptions& options);

// Streams the answer to one prompt. Reasoning goes to stderr, here and in a chat. A constrained
// answer that is cut short is an error.
absl::Status RunGenerate(const GenerateOptions& options);

// Answers each line of stdin, remembering the conversation, until the input ends. It takes over
// SIGINT, which cuts an answer short, or leaves if none is under way.
absl::Status RunChat(const ChatOptions& options);

absl::Status RunStatus(const StatusOptions& options);
absl::Status RunFlush(const ClientOptions& options);
absl::Status RunSleep(const ClientOptions& options);
absl::Status RunWake(const ClientOptions& options);

}  // namespace cistern
