#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/sampling_params.h"
#include "common/status.h"
#include "scheduler/engine/request/validator.h"

namespace cistern {

enum class FinishReason : uint8_t { kStop, kLength, kAbort };

// "stop", "length" or "abort".
std::string_view NameOf(FinishReason reason);

// How a choice ended.
struct Finish {
  FinishReason reason = FinishReason::kStop;
  std::optional<TokenId> stop_token;  // Set if its last token ended it.
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;  // Of the prompt, when the first of its choices was first admitted.
  int num_generated_tokens = 0;
};

// A choice's output, or the next part of it, in compact form.
struct ChoiceOutput {
  std::vector<TokenId> tokens;
  std::vector<TokenLogprob> logprobs;  // A position for each token, if the request wants them.
  std::optional<Finish> finish;        // Set in the last part.
};

// The next part of a stream.
struct Delta : ChoiceOutput {
  int choice = 0;
  std::string text;  // Valid UTF-8. Empty while a character or a possible stop string is pending.
  std::optional<std::string> stop_string;  // In the last part, if that is what ended the choice.
};

// A delta has at most this many tokens.
inline constexpr int kMaxDeltaTokens = 8;

class RequestState;

// A client's hold on an accepted request. Dropping it cancels whatever has not finished and gives
// back the request's memory. One thread at a time may use it.
class Generation {
 public:
  // Called on the step loop when there is something new to read: for a whole reply, only at its
  // ending. It is not called again until Next has come up empty. It can run before Submit returns
  // and after the Generation is gone, so it must hold its target weakly, and only schedule work.
  using Listener = std::function<void()>;

  explicit Generation(std::shared_ptr<RequestState> state);
  Generation(Generation&&) noexcept;
  Generation& operator=(Generation&&) = delete;
  ~Generation();

  const ValidRequest& request() const;

  // For a stream: the next delta, if there is one now. A choice that gets too far ahead of its
  // reader is paused until the reader catches up.
  std::optional<Delta> Next();

  // Ends what has not finished, with this reason in the log.
  void Cancel(absl::Status reason);

  // Unset while the request runs, and for a stream until Next has returned all that came before.
  // Then OK if every choice has its Finish, or else why the request failed.
  std::optional<absl::Status> ending() const;

  // For a whole reply that ended OK. Its text is the tokens passed through a TextStream made from
  // request().text_rules.
  const ChoiceOutput& output(int choice) const;

  // A position for each prompt token from the task's `scoring->start` on. Complete, unless the
  // request was aborted first, once any choice of the prompt has given a delta or the request has
  // ended; not to be read before.
  std::span<const TokenLogprob> prompt_logprobs(int prompt) const;

 private:
  std::shared_ptr<RequestState> state_;
  std::vector<TextStream> text_;  // One for each choice of a stream.
};

}  // namespace cistern
