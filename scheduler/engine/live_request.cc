#include "scheduler/engine/live_request.h"

#include <utility>

namespace cistern {

LiveRequest::LiveRequest(RequestId id, std::shared_ptr<RequestState> state,
                         Clock::time_point accepted_at, Scheduler& scheduler, Metrics& metrics)
    : id_(id),
      state_(std::move(state)),
      accepted_at_(accepted_at),
      scheduler_(scheduler),
      metrics_(metrics),
      choices_(request().num_choices()),
      num_cached_tokens_(request().tasks().size()),
      num_unfinished_(request().num_choices()),
      summary_{.id = request().id(), .num_choices = request().num_choices()} {
  if (request().text_rules().has_stop_strings()) {
    for (int index = 0; index < request().num_choices(); ++index) {
      choices_[index].stop_finder.emplace(request(), index);
    }
  }
  for (const Task& task : request().tasks()) summary_.num_prompt_tokens += std::ssize(task.prompt);
  scheduler_.Add(id_, request().tasks());
  ReserveTokens();
}

void LiveRequest::OnStarted(const Started& started, Clock::time_point now) {
  if (!std::exchange(started_, true)) metrics_.ObserveQueueTime(now - accepted_at_);
  metrics_.CountCacheLookup(started.num_prompt_tokens, started.num_cached_tokens);
  if (started.choice.choice % request().choices_per_prompt() == 0) {
    num_cached_tokens_[request().PromptOf(started.choice.choice)] = started.num_cached_tokens;
    summary_.num_cached_tokens += started.num_cached_tokens;
    metrics_.CountPromptTokens(started.num_prompt_tokens);
  }
}

void LiveRequest::OnProgress(const StepProgress& progress, Clock::time_point now) {
  const int index = progress.choice.choice;
  if (!progress.scored.empty())
    state_->AddPromptLogprobs(request().PromptOf(index), progress.scored);
  if (progress.sampled.empty() && !progress.ending) return;

  Choice& choice = choices_[index];
  if (!progress.sampled.empty()) CountToken(choice, now);

  std::optional<Finish> finish;
  if (progress.ending == Ending::kStopToken) {
    finish = FinishChoice(index, FinishReason::kStop);
    finish->stop_token = progress.sampled.front().token;
  } else if (choice.stop_finder && !progress.sampled.empty() &&
             choice.stop_finder->FindsStopString(progress.sampled.front().token)) {
    finish = FinishChoice(index, FinishReason::kStop);
  } else if (progress.ending) {
    finish = FinishChoice(index, FinishReason::kLength);
  }
  if (state_->AddOutput(index, progress.sampled, finish)) choice.ahead_of_reader = true;
  if (finish) return;
  if (IsAtAllowance(index)) needs_memory_ = true;
  if (choice.ahead_of_reader || needs_memory_) UpdatePause(index);
}

void LiveRequest::Resume(int index) {
  choices_[index].ahead_of_reader = false;
  UpdatePause(index);
}

bool LiveRequest::TryGrow() {
  if (!state_->TryGrow([this] { ReserveTokens(); })) return false;
  needs_memory_ = false;
  for (int index = 0; index < request().num_choices(); ++index) UpdatePause(index);
  return true;
}

bool LiveRequest::IsAtAllowance(int index) const {
  const int allowance = state_->TokenAllowance(index);
  // Each step that is still in flight can add one more token.
  return allowance < request().TaskOf(index).max_tokens &&
         choices_[index].num_generated_tokens + kMaxStepsUnderWay - 1 >= allowance;
}

void LiveRequest::UpdatePause(int index) {
  scheduler_.SetPaused({id_, index}, choices_[index].ahead_of_reader || IsAtAllowance(index));
}

void LiveRequest::ReserveTokens() {
  for (int index = 0; index < request().num_choices(); ++index) {
    scheduler_.ReserveTokens({id_, index}, state_->TokenAllowance(index));
  }
}

void LiveRequest::CountToken(Choice& choice, Clock::time_point now) {
  if (choice.num_generated_tokens++ == 0) {
    metrics_.CountFirstToken(now - accepted_at_);
    if (!summary_.time_to_first_token) summary_.time_to_first_token = now - accepted_at_;
  } else {
    metrics_.CountNextToken(now - choice.last_token_at);
  }
  choice.last_token_at = now;
  ++summary_.num_generated_tokens;
}

Finish LiveRequest::FinishChoice(int index, FinishReason reason) {
  scheduler_.Finish({id_, index});
  choices_[index].finished = true;
  --num_unfinished_;
  summary_.last_finish_reason = NameOf(reason);
  const int prompt = request().PromptOf(index);
  return {.reason = reason,
          .num_prompt_tokens = static_cast<int>(request().tasks()[prompt].prompt.size()),
          .num_cached_tokens = num_cached_tokens_[prompt],
          .num_generated_tokens = choices_[index].num_generated_tokens};
}

void LiveRequest::Abort() {
  for (int index = 0; index < request().num_choices(); ++index) {
    if (choices_[index].finished) continue;
    state_->AddOutput(index, {}, FinishChoice(index, FinishReason::kAbort));
  }
}

void LiveRequest::End(const absl::Status& ending) {
  for (int index = 0; index < request().num_choices(); ++index) scheduler_.Finish({id_, index});
  summary_.duration = Clock::now() - accepted_at_;
  // A grammar is refused later than any other field, but its client sees no difference.
  const bool is_refusal = absl::IsInvalidArgument(ending) || absl::IsResourceExhausted(ending);
  if (is_refusal && !state_->confirmed()) {
    metrics_.CountRejection(ending);
  } else {
    metrics_.CountEnding(summary_, ending);
  }
  state_->End(ending);
}

}  // namespace cistern
