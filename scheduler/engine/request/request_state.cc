#include "scheduler/engine/request/request_state.h"

#include <algorithm>
#include <utility>

#include "scheduler/core/scheduler.h"

namespace cistern {
namespace {

// The fixed records that the engine keeps, with the allocator's headers.
constexpr int64_t kBytesPerRequest = 3 * kKiB;
constexpr int64_t kBytesPerPrompt = 256;
constexpr int64_t kBytesPerChoice = 384 + Scheduler::kBytesPerSequence;

int64_t NumPromptLogprobs(const Task& task) {
  if (!task.scoring) return 0;
  return (std::ssize(task.prompt) - task.scoring->start) *
         LogprobsPerPosition(task.scoring->num_top);
}

// A constrained choice holds the mask for its next token, and a record of the query for it.
int64_t MaskBytes(int vocab_size) {
  return MaskWordsFor(vocab_size) * int64_t{sizeof(uint32_t)} + 256;
}

template <typename T>
void MoveFront(std::vector<T>& from, size_t count, std::vector<T>& to) {
  to.assign(from.begin(), from.begin() + count);
  from.erase(from.begin(), from.begin() + count);
}

}  // namespace

RequestSize RequestState::SizeOf(const ValidRequest& request, ReplySize reply) {
  constexpr int64_t kTokenBytes = sizeof(TokenId);
  constexpr int64_t kLogprobBytes = sizeof(TokenLogprob);
  const SamplingParams& sampling = request.sampling();
  const int64_t output_token_bytes = kTokenBytes + request.logprobs_per_token() * kLogprobBytes;
  // One reader looks for stop strings on the step loop, and the client has another.
  const int64_t text_bytes = 2 * ChoiceReader::MemoryBytes(request);
  const int64_t mask_bytes = request.grammar() == nullptr ? 0 : MaskBytes(request.vocab_size());

  // The scheduler keeps every token. A stream keeps a window of output, and a whole reply all.
  const int64_t token_bytes =
      kTokenBytes + reply.bytes_per_token + (request.stream() ? 0 : output_token_bytes);

  RequestSize size{.bytes_per_token = request.num_choices() * token_bytes};
  size.fixed_bytes = kBytesPerRequest + reply.fixed_bytes + request.text_rules().memory_bytes() +
                     std::ssize(sampling.logit_bias) * int64_t{sizeof(LogitBias)} +
                     std::ssize(sampling.stop_tokens) * kTokenBytes;
  size.fixed_bytes += ReplyRulesBytes(request);
  if (request.grammar() != nullptr) size.fixed_bytes += request.grammar()->memory_bytes();
  for (const Task& task : request.tasks()) {
    const int window_tokens = request.stream() ? std::min(task.max_tokens, kStreamWindowTokens) : 0;
    const int64_t choice_bytes =
        kBytesPerChoice + text_bytes + mask_bytes + window_tokens * output_token_bytes;
    size.max_output_bytes += task.num_choices * token_bytes * task.max_tokens;
    size.fixed_bytes += kBytesPerPrompt + std::ssize(task.prompt) * kTokenBytes +
                        NumPromptLogprobs(task) * kLogprobBytes + task.num_choices * choice_bytes;
  }
  return size;
}

RequestState::RequestState(ValidRequest request, RequestCharge charge,
                           Generation::Listener listener, Controls controls)
    : charge_(std::move(charge)),
      request_(std::move(request)),
      listener_(std::move(listener)),
      controls_(std::move(controls)),
      choices_(request_.num_choices()),
      scores_(request_.tasks().size()) {
  for (size_t prompt = 0; prompt < scores_.size(); ++prompt) {
    scores_[prompt].reserve(NumPromptLogprobs(request_.tasks()[prompt]));
  }
  ReserveOutput();
}

int RequestState::TokenAllowance(int choice) const {
  return std::min(charge_.token_allowance(), request_.TaskOf(choice).max_tokens);
}

bool RequestState::TryGrow(absl::FunctionRef<void()> reallocate) {
  return charge_.TryGrow([&] {
    ReserveOutput();
    reallocate();
  });
}

void RequestState::ReserveOutput() {
  const std::scoped_lock lock(mutex_);
  for (int choice = 0; choice < request_.num_choices(); ++choice) {
    int64_t num_tokens = TokenAllowance(choice);
    if (request_.stream()) num_tokens = std::min<int64_t>(num_tokens, kStreamWindowTokens);
    choices_[choice].unread.tokens.reserve(num_tokens);
    choices_[choice].unread.logprobs.reserve(num_tokens * request_.logprobs_per_token());
  }
}

void RequestState::Confirm() {
  std::unique_lock lock(mutex_);
  if (!std::exchange(confirmed_, true) && request_.stream()) Notify(std::move(lock));
}

bool RequestState::confirmed() const {
  const std::scoped_lock lock(mutex_);
  return confirmed_;
}

void RequestState::AddPromptLogprobs(int prompt, std::span<const TokenLogprob> logprobs) {
  const std::scoped_lock lock(mutex_);
  scores_[prompt].insert(scores_[prompt].end(), logprobs.begin(), logprobs.end());
}

bool RequestState::AddOutput(int choice, std::span<const TokenLogprob> sampled,
                             const std::optional<Finish>& finish) {
  std::unique_lock lock(mutex_);
  Choice& state = choices_[choice];
  ChoiceOutput& unread = state.unread;
  if (!sampled.empty()) unread.tokens.push_back(sampled.front().token);
  if (request_.wants_logprobs()) {
    unread.logprobs.insert(unread.logprobs.end(), sampled.begin(), sampled.end());
  }
  unread.finish = finish;
  confirmed_ = true;  // It may have been aborted before its grammar was compiled.
  if (!request_.stream()) return false;

  if (!std::exchange(state.readable, true)) readable_.push_back(choice);
  // Each step that is still in flight can add one more token.
  const int64_t most_unread = std::ssize(unread.tokens) + kMaxStepsUnderWay - 1;
  const bool paused = !finish && (state.paused || most_unread >= kStreamWindowTokens);
  state.paused = paused;
  Notify(std::move(lock));
  return paused;
}

void RequestState::End(absl::Status ending) {
  std::unique_lock lock(mutex_);
  ending_ = std::move(ending);
  Notify(std::move(lock));
}

void RequestState::Notify(std::unique_lock<std::mutex> lock) {
  if (std::exchange(notified_, true)) return;
  lock.unlock();
  listener_();
}

std::optional<Delta> RequestState::TakeDelta() {
  std::unique_lock lock(mutex_);
  if (readable_.empty()) {
    notified_ = false;
    return std::nullopt;
  }
  Delta delta;
  delta.choice = readable_.front();
  readable_.pop_front();

  Choice& state = choices_[delta.choice];
  ChoiceOutput& unread = state.unread;
  const size_t num_tokens = std::min<size_t>(unread.tokens.size(), kMaxDeltaTokens);
  MoveFront(unread.tokens, num_tokens, delta.tokens);
  MoveFront(unread.logprobs, num_tokens * request_.logprobs_per_token(), delta.logprobs);
  state.readable = !unread.tokens.empty();
  if (state.readable) {
    readable_.push_back(delta.choice);
  } else {
    delta.finish = unread.finish;
  }

  if (state.paused && std::ssize(unread.tokens) <= kStreamWindowTokens / 2) {
    state.paused = false;
    lock.unlock();
    controls_.resume(delta.choice);
  }
  return delta;
}

std::optional<absl::Status> RequestState::ending() const {
  const std::scoped_lock lock(mutex_);
  return readable_.empty() ? ending_ : std::nullopt;
}

void RequestState::Cancel(absl::Status reason) {
  std::unique_lock lock(mutex_);
  if (ending_) return;
  lock.unlock();
  controls_.cancel(std::move(reason));
}

}  // namespace cistern
