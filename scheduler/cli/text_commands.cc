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
#include "common/utf8.h"
#include "scheduler/cli/client_commands.h"
#include "scheduler/cli/print.h"
#include "scheduler/client/server_client.h"
#include "scheduler/engine/request/sampling_check.h"
#include "scheduler/engine/request/validator.h"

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

// Has the sampling and the system message, if there is one.
v1::GenerateRequest StartRequest(const ChatOptions& options) {
  v1::GenerateRequest request;
  const SamplingOptions& given = options.sampling;
  v1::SamplingParams& sampling = *request.mutable_sampling();
  if (given.max_tokens) sampling.set_max_tokens(*given.max_tokens);
  if (given.temperature) sampling.set_temperature(*given.temperature);
  if (given.top_p) sampling.set_top_p(*given.top_p);
  if (given.top_k) sampling.set_top_k(*given.top_k);
  if (given.min_p) sampling.set_min_p(*given.min_p);
  if (given.repetition_penalty) sampling.set_repetition_penalty(*given.repetition_penalty);
  if (given.seed) sampling.set_seed(*given.seed);
  sampling.set_ignore_eos(given.ignore_eos);
  for (const std::string& stop : given.stop) sampling.add_stop(stop);
  if (options.system) AddMessage("system", *options.system, request);
  return request;
}

// Prints the answer as it comes, and ends its line. Being stopped is not an error.
absl::StatusOr<std::string> PrintAnswer(const ServerClient& client,
                                        const v1::GenerateRequest& request,
                                        const std::stop_token& stop = {}) {
  std::string answer;
  const auto print = [&answer](const v1::GenerateResponse& part) {
    answer += part.text();
    return Print(part.text());
  };
  absl::Status status = client.Generate(request, print, stop);
  if (stop.stop_requested() && absl::IsCancelled(status)) status = absl::OkStatus();
  if (status.ok() || !answer.empty()) status.Update(Print("\n"));
  RETURN_IF_ERROR(status);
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
absl::StatusOr<std::string> PrintAnswerUntilInterrupted(const ServerClient& client,
                                                        const v1::GenerateRequest& request) {
  std::stop_source interrupted;
  std::thread watcher([&interrupted] {
    const sigset_t signals = InterruptSignal();
    int received = 0;
    sigwait(&signals, &received);
    interrupted.request_stop();
  });
  absl::StatusOr<std::string> answer = PrintAnswer(client, request, interrupted.get_token());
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
  ASSIGN_OR_RETURN(std::string answer, PrintAnswerUntilInterrupted(client, request));
  AddMessage("assistant", std::move(answer), request);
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
  if (status.ok()) return CheckUtf8("--system", options.system.value_or(""));
  const std::string field = FieldOf(status);
  return RenameField(status, field, "--" + absl::StrReplaceAll(field, {{"_", "-"}}));
}

absl::Status RunGenerate(const GenerateOptions& options) {
  std::string prompt = options.prompt;
  if (prompt == "-") prompt.assign(std::istreambuf_iterator<char>(std::cin), {});
  RETURN_IF_ERROR(CheckUtf8("the prompt", prompt));
  v1::GenerateRequest request = StartRequest(options);

  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options.client));
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  if (model.has_chat_template() && !options.raw) {
    AddMessage("user", std::move(prompt), request);
  } else if (options.system) {
    return Invalid("--system needs a model with a chat template");
  } else {
    request.set_text(std::move(prompt));
  }
  return PrintAnswer(client, request).status();
}

absl::Status RunChat(const ChatOptions& options) {
  MaskInterrupt(SIG_BLOCK);
  const v1::GenerateRequest start = StartRequest(options);
  ASSIGN_OR_RETURN(const ServerClient client, ServerClient::Open(options.client));
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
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
