#include "tests/simulation/clients.h"

#include <algorithm>
#include <iterator>
#include <memory>

#include "tests/simulation/violation.h"

namespace cistern::simulation {
namespace {

Fingerprint PrefixOf(const Task& task, int num_tokens) {
  Fingerprint prefix = EmptyPrefix(task.seed);
  for (int i = 0; i < num_tokens; ++i) prefix = Mix(prefix, task.prompt[i]);
  return prefix;
}

}  // namespace

Clients::Clients(Scheduler& scheduler, const Capacity& capacity, Dice& dice)
    : scheduler_(scheduler),
      capacity_(capacity),
      dice_(dice),
      common_text_(capacity.max_model_len) {
  // Whole blocks of one token, so that equal blocks turn up under different parents.
  for (size_t i = 0; i < common_text_.size(); ++i) {
    common_text_[i] = i % kBlockSize == 0 ? dice_.Between(0, 1) : common_text_[i - 1];
  }
}

Task Clients::RandomTask() {
  const int longest = dice_.OneIn(4) ? capacity_.max_model_len : capacity_.max_model_len / 2;
  int num_tokens = dice_.Between(1, longest);
  if (dice_.OneIn(4)) num_tokens = std::min(RoundUp(num_tokens, kBlockSize), longest);

  Task task{.prompt = {common_text_.begin(), common_text_.begin() + num_tokens}};
  if (dice_.OneIn(2)) task.prompt[dice_.Between(0, num_tokens - 1)] = kVocabSize - 1;
  if (dice_.OneIn(60)) task.prompt[dice_.Between(0, num_tokens - 1)] = kPoisonToken;
  task.seed = dice_.Between(0, 7);
  task.tenant[0] = TenantOfSeed(task.seed);
  task.num_choices = dice_.OneIn(4) ? dice_.Between(2, 4) : 1;
  task.max_tokens = dice_.OneIn(8) ? longest - num_tokens : dice_.Between(0, longest - num_tokens);
  task.constrained = dice_.OneIn(4);
  if (dice_.OneIn(3)) task.scoring = {dice_.Between(1, num_tokens), dice_.Between(0, 2)};

  SamplingParams sampling{.num_top_logprobs = dice_.Between(0, 2)};
  if (dice_.OneIn(4)) sampling.stop_tokens = {0};
  task.sampling = std::make_shared<SamplingParams>(sampling);
  return task;
}

void Clients::SendRequest() {
  std::vector<Task>& tasks = tasks_[++last_request_];
  tasks.resize(dice_.OneIn(8) ? 2 : 1);
  ChoiceId id{last_request_, 0};
  for (Task& task : tasks) {
    task = RandomTask();
    const int num_tokens = static_cast<int>(task.prompt.size());
    for (int index = 0; index < task.num_choices; ++index, ++id.choice) {
      const int first_scored = task.scoring && index == 0 ? task.scoring->start : num_tokens;
      live_.emplace(id, Choice{&task, index, first_scored, PrefixOf(task, num_tokens)});
    }
  }
  scheduler_.Add(last_request_, tasks);
}

std::map<ChoiceId, Clients::Choice>::iterator Clients::RandomChoice() {
  return std::next(live_.begin(), dice_.Between(0, num_live() - 1));
}

// One choice, as a stop string does, or a whole request with the choices that are gone already.
void Clients::CancelSome() {
  if (live_.empty()) return;
  const ChoiceId picked = RandomChoice()->first;
  if (dice_.OneIn(2)) {
    FinishRequest(picked.request);
  } else {
    scheduler_.Finish(picked);
    Forget(picked);
  }
}

void Clients::Convict(ChoiceId id) {
  Require(std::ranges::count(live_.at(id).task->prompt, kPoisonToken) > 0,
          "a request fails for crashes that it did not cause");
  FinishRequest(id.request);
}

void Clients::FinishRequest(RequestId request) {
  for (ChoiceId id{request, 0}; id.choice < 8; ++id.choice) {
    scheduler_.Finish(id);
    Forget(id);
  }
}

void Clients::TogglePause() {
  if (live_.empty()) return;
  auto& [id, choice] = *RandomChoice();
  // Only a reader can fall behind, and there is nothing to read before the first token.
  if (choice.num_generated == 0) return;
  choice.paused = !choice.paused;
  scheduler_.SetPaused(id, choice.paused);
}

void Clients::ResumeAll() {
  for (auto& [id, choice] : live_) {
    choice.paused = false;
    scheduler_.SetPaused(id, false);
  }
}

void Clients::GiveMasks(int one_in) {
  for (const auto& [id, choice] : live_) {
    const auto generated = choice.task->constrained ? scheduler_.TokensToMask(id) : std::nullopt;
    if (!generated || !dice_.OneIn(one_in)) continue;
    Fingerprint prefix = PrefixOf(*choice.task, static_cast<int>(choice.task->prompt.size()));
    for (const TokenId token : *generated) prefix = Mix(prefix, token);
    scheduler_.SetMask(id, MaskAfter(prefix), /*was_slow=*/dice_.OneIn(50));
  }
}

bool Clients::AnyLacksMask() const {
  return std::ranges::any_of(live_, [this](const auto& entry) {
    return entry.second.task->constrained && scheduler_.TokensToMask(entry.first);
  });
}

bool Clients::AnyCanRun() const {
  return std::ranges::any_of(live_, [](const auto& entry) { return !entry.second.paused; });
}

void Clients::Check(const StepProgress& progress) {
  Require(live_.contains(progress.choice), "a sequence makes progress after its end");
  if (progress.ending == Ending::kNotFinite) {
    Forget(progress.choice);
    return;
  }
  Choice& choice = live_.at(progress.choice);
  const Task& task = *choice.task;
  CheckScores(progress, choice);

  std::optional<Ending> ending;
  if (!progress.sampled.empty()) {
    const TokenMask mask = task.constrained ? MaskAfter(choice.prefix) : nullptr;
    const TokenLogprob expected = Sample(choice.prefix, task.seed, choice.index, mask);
    Require(std::ranges::count(progress.sampled, expected) == 1 + task.sampling->num_top_logprobs,
            "a token differs from the sequence's own");
    choice.prefix = Mix(choice.prefix, expected.token);
    if (++choice.num_generated == task.max_tokens) ending = Ending::kLength;
    if (!task.sampling->stop_tokens.empty() && expected.token == 0) ending = Ending::kStopToken;
  } else if (task.max_tokens == 0 && progress.ending) {
    ending = Ending::kLength;
  }
  Require(progress.ending == ending, "a sequence ends at the wrong time");
  if (!ending) return;
  Require(std::cmp_equal(choice.next_score_position, task.prompt.size()), "a score is missing");
  ++num_completed_;
  Forget(progress.choice);
}

void Clients::CheckScores(const StepProgress& progress, Choice& choice) {
  if (progress.scored.empty()) return;
  const Task& task = *choice.task;
  Fingerprint prefix = PrefixOf(task, choice.next_score_position);
  for (size_t i = 0; i < progress.scored.size(); i += 1 + task.scoring->num_top) {
    Require(std::cmp_less(choice.next_score_position, task.prompt.size()), "a score is repeated");
    const TokenId token = task.prompt[choice.next_score_position++];
    Require(progress.scored[i] == Score(prefix, token), "a score is repeated, skipped or wrong");
    prefix = Mix(prefix, token);
  }
}

void Clients::Forget(ChoiceId id) {
  live_.erase(id);
  const auto sibling = live_.lower_bound({id.request, 0});
  if (sibling == live_.end() || sibling->first.request != id.request) tasks_.erase(id.request);
}

}  // namespace cistern::simulation
