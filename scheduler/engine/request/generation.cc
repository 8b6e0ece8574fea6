#include "scheduler/engine/request/generation.h"

#include <utility>

#include "scheduler/engine/request/request_state.h"

namespace cistern {

std::string_view NameOf(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kAbort:
      break;
  }
  return "abort";
}

Generation::Generation(std::shared_ptr<RequestState> state) : state_(std::move(state)) {
  if (!request().stream) return;
  text_.reserve(request().num_choices());
  for (int i = 0; i < request().num_choices(); ++i) text_.emplace_back(*request().text_rules);
}

Generation::Generation(Generation&&) noexcept = default;

Generation::~Generation() {
  if (state_ != nullptr) Cancel(absl::CancelledError("cancelled"));
}

void Generation::Cancel(absl::Status reason) { state_->Cancel(std::move(reason)); }

const ValidRequest& Generation::request() const { return state_->request(); }

std::optional<Delta> Generation::Next() {
  std::optional<Delta> delta = state_->TakeDelta();
  if (!delta) return std::nullopt;

  TextStream& text = text_[delta->choice];
  std::span<const TokenId> tokens = delta->tokens;
  const std::optional<TokenId> stop_token =
      delta->finish ? delta->finish->stop_token : std::nullopt;
  if (stop_token) tokens = tokens.first(tokens.size() - 1);
  for (const TokenId token : tokens) text.Append(token, delta->text);
  if (stop_token) text.AppendStopToken(*stop_token, delta->text);
  if (delta->finish) {
    text.Flush(delta->text);
    delta->stop_string = text.stop_string();
  }
  return delta;
}

std::optional<absl::Status> Generation::ending() const { return state_->ending(); }

const ChoiceOutput& Generation::output(int choice) const { return state_->output(choice); }

std::span<const TokenLogprob> Generation::prompt_logprobs(int prompt) const {
  return state_->prompt_logprobs(prompt);
}

}  // namespace cistern
