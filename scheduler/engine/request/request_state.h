#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "scheduler/engine/request/generation.h"
#include "scheduler/engine/request/reply_size.h"
#include "scheduler/engine/request/request_charge.h"

namespace cistern {

// A choice of a stream is paused so that at most this many tokens are unread, and resumed at half.
inline constexpr int kStreamWindowTokens = 64;

// What the step loop and a client's Generation share: the request, its unread output, and the
// charge for both, which is released when neither refers to it any more. Thread-safe.
class RequestState {
 public:
  // How the Generation calls the step loop. Neither may block.
  struct Controls {
    std::function<void(absl::Status reason)> cancel;
    std::function<void(int choice)> resume;
  };

  // The most that the request holds in the engine and the scheduler, from now until it is gone,
  // plus what its client's API holds for the reply.
  static RequestSize SizeOf(const ValidRequest& request, ReplySize reply);

  RequestState(ValidRequest request, RequestCharge charge, Generation::Listener listener,
               Controls controls);

  const ValidRequest& request() const { return request_; }

  // For the step loop.

  // How many tokens of a choice have been charged for. TryGrow raises that if there is memory, and
  // then calls `reallocate` for the caller's own copy of the tokens, as RequestCharge::TryGrow
  // describes.
  int TokenAllowance(int choice) const;
  bool TryGrow(absl::FunctionRef<void()> reallocate);

  void Confirm();
  void AddPromptLogprobs(int prompt, std::span<const TokenLogprob> logprobs);

  // `sampled` is one token followed by its alternatives, or is empty. Returns true if the choice
  // must now be paused.
  bool AddOutput(int choice, std::span<const TokenLogprob> sampled,
                 const std::optional<Finish>& finish);

  void End(absl::Status ending);

  // For the Generation, which documents them.

  bool confirmed() const;
  std::optional<Delta> TakeDelta();
  std::optional<absl::Status> ending() const;
  const ChoiceOutput& output(int choice) const { return choices_[choice].unread; }
  std::span<const TokenLogprob> prompt_logprobs(int prompt) const { return scores_[prompt]; }
  void Cancel(absl::Status reason);

 private:
  struct Choice {
    ChoiceOutput unread;
    bool readable = false;
    bool paused = false;
  };

  void ReserveOutput();
  void Notify(std::unique_lock<std::mutex> lock);

  RequestCharge charge_;  // First, so that it is released after the rest is freed.
  const ValidRequest request_;
  const Generation::Listener listener_;
  const Controls controls_;

  mutable std::mutex mutex_;
  std::vector<Choice> choices_;
  std::vector<std::vector<TokenLogprob>> scores_;  // By prompt.
  std::deque<int> readable_;  // A stream's choices that have unread output, oldest first.
  std::optional<absl::Status> ending_;
  bool confirmed_ = request_.grammar() == nullptr;
  bool notified_ = false;
};

}  // namespace cistern
