#include "scheduler/engine/grammars/mask_supply.h"

#include <algorithm>
#include <utility>

#include "common/units.h"

namespace cistern {
namespace {

// A request that gets no mask from this many processes in a row may be what kills them.
constexpr int kMaxLosses = 5;

}  // namespace

void MaskSupply::Start() {
  if (service_ == nullptr) return;
  service_->Begin({.on_opened =
                       [this](RequestId id, const absl::Status& status) {
                         loop_.post([=, this] { OnOpened(id, status); });
                       },
                   .on_masks =
                       [this](std::vector<MaskAnswer> answers) {
                         loop_.post([this, answers = std::move(answers)] { OnMasks(answers); });
                       },
                   .on_lost =
                       [this](std::optional<RequestId> culprit, const absl::Status& cause) {
                         loop_.post([=, this] { OnLost(culprit, cause); });
                       }});
}

void MaskSupply::Add(RequestId id, const ValidRequest& request) {
  if (request.grammar() != nullptr) Open(id, requests_[id] = {.valid = &request});
}

void MaskSupply::Remove(RequestId id) {
  if (requests_.erase(id) > 0) service_->Close(id);
}

void MaskSupply::Open(RequestId id, Request& request) {
  const ValidRequest& valid = *request.valid;
  request.choices.clear();
  service_->Open({id, valid.grammar(), valid.tasks().front().tenant, valid.sampling().stop_tokens,
                  request.has_opened});
}

void MaskSupply::OnOpened(RequestId id, const absl::Status& status) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  if (!status.ok()) {
    loop_.end(id, status);
    return;
  }
  Request& request = found->second;
  request.has_opened = true;
  request.choices.resize(request.valid->num_choices());
  std::vector<ChoiceId> choices;
  choices.reserve(request.choices.size());
  for (int index = 0; index < request.valid->num_choices(); ++index) choices.push_back({id, index});
  // One that has its masks already, as when it is queued or paused, has not been starved.
  const auto needs_mask = [&](ChoiceId each) { return scheduler_.TokensToMask(each).has_value(); };
  if (std::ranges::none_of(choices, needs_mask)) request.num_losses = 0;
  Query(choices);
}

void MaskSupply::OnProgress(std::span<const StepProgress> all_progress) {
  if (requests_.empty()) return;
  std::vector<ChoiceId> choices;
  for (const StepProgress& progress : all_progress) {
    const auto found = requests_.find(progress.choice.request);
    const bool is_open = found != requests_.end() && !found->second.choices.empty();
    if (is_open && !progress.sampled.empty()) choices.push_back(progress.choice);
  }
  num_last_queried_ = static_cast<int>(choices.size());
  Query(choices);
}

void MaskSupply::Query(std::span<const ChoiceId> choices) {
  const Clock::time_point slow_at =
      Clock::now() + patience_.slow + std::ssize(choices) * patience_.per_mask;
  std::vector<MaskQuery> queries;
  for (const ChoiceId id : choices) {
    const std::optional<std::span<const TokenId>> tokens = scheduler_.TokensToMask(id);
    if (!tokens) continue;
    Choice& choice = requests_.at(id.request).choices[id.choice];
    const auto untold = tokens->subspan(std::exchange(choice.num_tokens_told, tokens->size()));
    queries.push_back({id, {untold.begin(), untold.end()}});
    choice.slow_at = slow_at;
  }
  if (!queries.empty()) service_->Query(std::move(queries));
}

void MaskSupply::OnMasks(const std::vector<MaskAnswer>& answers) {
  const Clock::time_point now = Clock::now();
  for (const auto& [id, mask] : answers) {
    if (!scheduler_.TokensToMask(id)) continue;  // It has ended since it was asked about.
    if (!mask.ok()) {
      loop_.end(id.request, mask.status());
      continue;
    }
    Request& request = requests_.at(id.request);
    request.num_losses = 0;
    if (request.choices[id.choice].num_tokens_told == 0) loop_.confirm(id.request);
    scheduler_.SetMask(id, *mask, /*was_slow=*/now > request.choices[id.choice].slow_at);
  }
}

void MaskSupply::OnLost(std::optional<RequestId> culprit, const absl::Status& cause) {
  metrics_.CountGrammarRestart();
  if (culprit) {
    loop_.end(*culprit, cause);
  } else {
    std::vector<RequestId> starved;
    for (auto& [id, request] : requests_) {
      if (++request.num_losses == kMaxLosses) starved.push_back(id);
    }
    const absl::Status ending = absl::InternalError(fmt::format(
        "the grammar process failed each time that it had this request: {}", MessageOf(cause)));
    for (const RequestId id : starved) loop_.end(id, ending);
  }
  Start();
  for (auto& [id, request] : requests_) Open(id, request);
}

GrammarState MaskSupply::state() const {
  GrammarState state = service_ == nullptr ? GrammarState() : service_->state();
  // Anyone may read this, and an exact size would tell which schema another tenant has sent.
  state.cached_bytes = CeilDiv(state.cached_bytes, kMiB) * kMiB;
  return state;
}

std::optional<StepMasks> MaskSupply::TakeMasks() {
  if (!scheduler_.owes_masks()) return std::nullopt;
  if (std::optional<StepMasks> masks = scheduler_.TakeMasks()) return masks;

  const Clock::time_point now = Clock::now();
  const std::pair step(scheduler_.epoch(), scheduler_.oldest_step());
  if (std::exchange(awaited_step_, step) != step) {
    late_at_ = now + patience_.late + num_last_queried_ * patience_.per_mask;
    loop_.wake_at(late_at_);
  }
  if (now < late_at_) return std::nullopt;
  metrics_.CountLateMasks(scheduler_.DropLateChunks());
  return scheduler_.TakeMasks();
}

}  // namespace cistern
