#include "scheduler/engine/request/generation.h"

#include <utility>

#include "scheduler/engine/request/request_state.h"

namespace cistern {

Generation::Generation(std::shared_ptr<RequestState> state) : state_(std::move(state)) {
  readers_.reserve(request().num_choices());
  for (int i = 0; i < request().num_choices(); ++i) readers_.emplace_back(request(), i);
}

Generation::Generation(Generation&&) noexcept = default;

Generation::~Generation() {
  if (state_ != nullptr) Cancel(absl::CancelledError("cancelled"));
}

void Generation::Cancel(absl::Status reason) { state_->Cancel(std::move(reason)); }

const ValidRequest& Generation::request() const { return state_->request(); }

bool Generation::confirmed() const { return state_->confirmed(); }

std::optional<Delta> Generation::Next() { return state_->TakeDelta(); }

std::optional<absl::Status> Generation::ending() const { return state_->ending(); }

const ChoiceOutput& Generation::output(int choice) const { return state_->output(choice); }

std::span<const TokenLogprob> Generation::prompt_logprobs(int prompt) const {
  return state_->prompt_logprobs(prompt);
}

}  // namespace cistern
