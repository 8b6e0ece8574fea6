// `generate` and `chat`.
#include <absl/strings/str_replace.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <iterator>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "common/field_error.h"
#include "common/os/file.h"
#include "common/utf8.h"
#include "scheduler/cli/client_commands.h"
#include "scheduler/cli/print.h"
#include "scheduler/client/server_client.h"
#include "scheduler/engine/request/sampling_check.h"
#include "scheduler/engine/request/validator.h"
#include "scheduler/json/reader.h"

namespace cistern {
namespace {

constexpr std::string_view kClearCommand = "/clear";

absl::Status CheckUtf8(std::string_view what, std::string_view text) {
  return IsValidUtf8(text) ? absl::OkStatus() : Invalid("{} is not valid UTF-8", what);
}

void AddMessage(const char* role, std::string content, v1::GenerateRequest& request) {
  v1::ChatMessage& message = *request.mutable_chat()->add_messages();
  message.set_role(role);
  message.set_content(std::move(content));
}

absl::StatusOr<std::string> ReadUtf8File(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  RETURN_IF_ERROR(CheckUtf8(path, text));
  return text;
}

// The server's message has neither the file's name nor the kind of mistake.
absl::StatusOr<std::string> ReadSchemaFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadUtf8File(path));
  const absl::Status syntax = JsonValue::Parse(text).status();
  if (syntax.ok() || IsJsonTooDeep(syntax)) return text;
  return Invalid("{}: is not valid JSON ({})", path, MessageOf(syntax));
}

absl::Status SetConstraint(const ConstraintOptions& given, v1::GenerateRequest& request) {
  if (given.json_object) request.mutable_constraint()->set_json_object(true);
  if (given.regex) request.mutable_constraint()->set_regex(*given.regex);
  for (const std::string& choice : given.choices) {
    request.mutable_constraint()->mutable_choices()->add_values(choice);
  }
  if (!given.json_schema_file.empty()) {
    ASSIGN_OR_RETURN(*request.mutable_constraint()->mutable_json_schema(),
                     ReadSchemaFile(given.json_schema_file));
  }
  if (!given.grammar_file.empty()) {
    ASSIGN_OR_RETURN(*request.mutable_constraint()->mutable_grammar(),
                     ReadUtf8File(given.grammar_file));
  }
  return absl::OkStatus();
}

// Has all but the user's messages.
absl::StatusOr<v1::GenerateRequest> StartRequest(const ChatOptions& options) {
  v1::GenerateRequest request;
  RETURN_IF_ERROR(SetConstraint(options.constraint, request));
  const SamplingOptions& given = options.sampling;
  v1::SamplingParams& sampling = *request.mutable_sampling();
  if (given.max_tokens) sampling.set_max_tokens(*given.max_tokens);
  if (given.temperature) sampling.set_temperature(*given.temperature);
  if (given.top_p) sampling.set_top_p(*given.top_p);
  if (given.top_k) sampling.set_top_k(*given.top_k);
  if (given.min_p) sampling.set_min_p(*given.min_p);
  if (given.repetition_penalty) sampling.set_repetition_penalty(*given.repetition_penalty);
  if (given.seed) sampling.set_seed(*given.seed);
  if (given.thinking_token_budget) sampling.set_thinking_token_budget(*given.thinking_token_budget);
  sampling.set_ignore_eos(given.ignore_eos);
  for (const std::string& stop : given.stop) sampling.add_stop(stop);
  if (options.system) AddMessage("system", *options.system, request);
  if (!options.reasoning_effort.empty()) {
    request.mutable_chat()->set_reasoning_effort(options.reasoning_effort);
  }
  return request;
}

// A server from before these fields would ignore them.
absl::Status CheckServer(const v1::GetModelInfoResponse& model, const v1::GenerateRequest& start) {
  const bool is_new = start.has_constraint() || !start.chat().reasoning_effort().empty() ||
                      start.sampling().has_thinking_token_budget();
  if (!is_new || model.has_takes_constraints()) return absl::OkStatus();
  return absl::UnimplementedError("the server is too old for constraints and reasoning");
}

// Prints the reasoning and the answer as they come, and ends their lines. Being stopped is not an
// error.
absl::StatusOr<v1::ChatMessage> PrintAnswer(const ServerClient& client,
                                            const v1::GenerateRequest& request,
                                            const std::stop_token& stop = {}) {
  v1::ChatMessage answer;
  answer.set_role("assistant");
  v1::FinishReason reason = v1::FINISH_REASON_UNSPECIFIED;
  const auto end_reasoning = [&answer] {
    if (!answer.reasoning().empty() && answer.content().empty()) std::cerr << "\n\n";
  };
  const auto print = [&](const v1::GenerateResponse& part) {
    std::cerr << part.reasoning();
    answer.mutable_reasoning()->append(part.reasoning());
    if (!part.text().empty()) end_reasoning();
    answer.mutable_content()->append(part.text());
    reason = part.finish_reason();
    return Print(part.text());
  };
  absl::Status status = client.Generate(request, print, stop);
  end_reasoning();
  if (stop.stop_requested() && absl::IsCancelled(status)) status = absl::OkStatus();
  if (status.ok() || !answer.content().empty()) status.Update(Print("\n"));
  RETURN_IF_ERROR(status);
  if (request.has_constraint() && !stop.stop_requested() && reason != v1::FINISH_REASON_STOP) {
    return absl::OutOfRangeError(
        fmt::format("the answer is incomplete: {}",
                    reason == v1::FINISH_REASON_LENGTH
                        ? "it reached --max-tokens, --stop or the end of the context"
                        : "it was aborted"));
  }
  return answer;
}

sigset_t InterruptSignal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  return signals;
}

// `how` is SIG_BLOCK or SIG_UNBLOCK. Threads start with their creator's mask.
void MaskInterrupt(int how) {
  const sigset_t signals = InterruptSignal();
  pthread_sigmask(how, &signals, nullptr);
}

// SIGINT must be blocked in every thread.
absl::StatusOr<v1::ChatMessage> PrintAnswerUntilInterrupted(const ServerClient& client,
                                                            const v1::GenerateRequest& request) {
  std::stop_source interrupted;
  std::thread watcher([&interrupted] {
    const sigset_t signals = InterruptSignal();
    int received = 0;
    sigwait(&signals, &received);
    interrupted.request_stop();
  });
  absl::StatusOr<v1::ChatMessage> answer = PrintAnswer(client, request, interrupted.get_token());
  pthread_kill(watcher.native_handle(), SIGINT);
  watcher.join();
  return answer;
}

// False at the end of the input. While it waits, SIGINT ends the process as usual.
bool ReadLine(bool interactive, std::string& line) {
  MaskInterrupt(SIG_UNBLOCK);
  if (interactive) std::cerr << "> ";
  const bool read = static_cast<bool>(std::getline(std::cin, line));
  MaskInterrupt(SIG_BLOCK);
  if (interactive && !read) std::cerr << '\n';
  if (line.ends_with('\r')) line.pop_back();
  return read;
}

// Adds the line and its answer to the conversation, or after a failure neither.
absl::Status TakeTurn(const ServerClient& client, const std::string& line,
                      v1::GenerateRequest& conversation) {
  RETURN_IF_ERROR(CheckUtf8("the line", line));
  v1::GenerateRequest request = conversation;
  AddMessage("user", line, request);
  ASSIGN_OR_RETURN(v1::ChatMessage answer, PrintAnswerUntilInterrupted(client, request));
  *request.mutable_chat()->add_messages() = std::move(answer);
  conversation = std::move(request);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckUsage(const ChatOptions& options) {
  const SamplingOptions& given = options.sampling;
  const SamplingDraft draft{.temperature = given.temperature,
                            .top_p = given.top_p,
                            .top_k = given.top_k,
                            .min_p = given.min_p,
                            .repetition_penalty = given.repetition_penalty};
  absl::Status status = CheckRules(draft, {}).status();
  status.Update(CheckStopStrings(given.stop));
  if (given.max_tokens.value_or(0) < 0)
    status.Update(FieldError("max_tokens", "must not be negative"));
  if (given.thinking_token_budget.value_or(0) < 0)
    status.Update(FieldError("thinking_token_budget", "must not be negative"));
  const std::string field = FieldOf(status);
  RETURN_IF_ERROR(RenameField(status, field, "--" + absl::StrReplaceAll(field, {{"_", "-"}})));

  RETURN_IF_ERROR(CheckUtf8("--reasoning-effort", options.reasoning_effort));
  RETURN_IF_ERROR(CheckUtf8("--regex", options.constraint.regex.value_or("")));
  for (const std::string& choice : options.constraint.choices) {
    RETURN_IF_ERROR(CheckUtf8("--choices", choice));
  }
  return CheckUtf8("--system", options.system.value_or(""));
}

absl::Status RunGenerate(const GenerateOptions& options) {
  std::string prompt = options.prompt;
  if (prompt == "-") prompt.assign(std::istreambuf_iterator<char>(std::cin), {});
  RETURN_IF_ERROR(CheckUtf8("the prompt", prompt));
  ASSIGN_OR_RETURN(v1::GenerateRequest request, StartRequest(options));

  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options.client));
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  RETURN_IF_ERROR(CheckServer(model, request));
  if (model.has_chat_template() && !options.raw) {
    AddMessage("user", std::move(prompt), request);
  } else if (request.has_chat()) {
    return Invalid("{} needs a model with a chat template",
                   options.system ? "--system" : "--reasoning-effort");
  } else {
    request.set_text(std::move(prompt));
  }
  return PrintAnswer(client, request).status();
}

absl::Status RunChat(const ChatOptions& options) {
  MaskInterrupt(SIG_BLOCK);
  ASSIGN_OR_RETURN(const v1::GenerateRequest start, StartRequest(options));
  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options.client));
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  RETURN_IF_ERROR(CheckServer(model, start));
  if (!model.has_chat_template()) {
    return Invalid("{} has no chat template: use `cistern generate`", model.name());
  }
  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) {
    std::cerr << fmt::format("{}. Ctrl-C stops an answer, {} starts over, Ctrl-D leaves.\n",
                             model.name(), kClearCommand);
  }
  v1::GenerateRequest conversation = start;
  for (std::string line; ReadLine(interactive, line);) {
    if (line == kClearCommand) {
      conversation = start;
    } else if (!line.empty()) {
      const absl::Status turn = TakeTurn(client, line, conversation);
      if (!interactive) RETURN_IF_ERROR(turn);
      if (!turn.ok()) std::cerr << MessageOf(turn) << '\n';
    }
  }
  return absl::OkStatus();
}

}  // namespace cistern
