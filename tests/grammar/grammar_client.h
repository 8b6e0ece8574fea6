// Drives the real grammar process through the scheduler's client, and waits for what it reports.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "common/grammars/memory.h"
#include "scheduler/engine/grammars/grammar_process.h"
#include "scheduler/engine/telemetry/log.h"

namespace cistern {

class GrammarClient {
 public:
  struct Loss {
    std::optional<RequestId> culprit;
    absl::Status cause;
  };

  GrammarClient(const Tokenizer& tokenizer, GrammarProcessOptions options)
      : service_(MakeGrammarProcess(tokenizer, std::move(options), log_)) {
    Begin();
  }

  GrammarService& service() { return *service_; }

  void Begin() {
    service_->Begin(
        {.on_opened = [this](RequestId id, auto status) { Record([&] { opened_[id] = status; }); },
         .on_masks =
             [this](const std::vector<MaskAnswer>& answers) {
               Record([&] {
                 for (const MaskAnswer& answer : answers)
                   masks_.emplace(answer.choice, answer.mask);
               });
             },
         .on_lost = [this](auto culprit,
                           auto cause) { Record([&] { loss_ = {culprit, cause}; }); }});
  }

  RequestId StartOpen(Grammar grammar, std::vector<TokenId> stop_tokens = {}, uint8_t tenant = 0,
                      bool was_open = false) {
    service_->Open({++last_request_,
                    std::make_shared<Grammar>(std::move(grammar)),
                    {tenant},
                    std::move(stop_tokens),
                    was_open});
    return last_request_;
  }

  absl::Status AwaitOpened(RequestId request) {
    const auto lock = Await([&] { return opened_.contains(request); });
    return opened_[request];
  }

  absl::StatusOr<TokenMask> AwaitMask(ChoiceId choice) {
    const auto lock = Await([&] { return masks_.contains(choice); });
    return masks_.extract(choice).mapped();
  }

  absl::StatusOr<TokenMask> Ask(ChoiceId choice, std::vector<TokenId> new_tokens) {
    service_->Query({{choice, std::move(new_tokens)}});
    return AwaitMask(choice);
  }

  Loss AwaitLoss() {
    const auto lock = Await([&] { return loss_.has_value(); });
    return std::exchange(loss_, std::nullopt).value_or(Loss());
  }

  GrammarState AwaitState(const auto& condition) {
    while (true) {
      if (const GrammarState state = service_->state(); state.pid != 0 && condition(state)) {
        return state;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  bool HasOpened(RequestId request) {
    const std::scoped_lock lock(mutex_);
    return opened_.contains(request);
  }

 private:
  void Record(const auto& change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_all();
  }

  std::unique_lock<std::mutex> Await(const auto& condition) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, condition);
    return lock;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<RequestId, absl::Status> opened_;
  std::map<ChoiceId, absl::StatusOr<TokenMask>> masks_;
  std::optional<Loss> loss_;

  RequestId last_request_;
  Log log_{LogFormat::kText};
  std::unique_ptr<GrammarService> service_;
};

}  // namespace cistern
