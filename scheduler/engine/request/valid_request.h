#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/grammar.h"
#include "common/sampling_params.h"
#include "scheduler/core/task.h"
#include "scheduler/engine/request/key_id.h"
#include "scheduler/text/text_stream.h"

namespace cistern {

class ReplyRules;

// A request that can be run to its end. Only the validator can make one, and nothing can change it
// afterwards, so any number of threads may read it.
class ValidRequest {
 public:
  ValidRequest(ValidRequest&&) = default;
  ValidRequest& operator=(ValidRequest&&) = delete;

  const std::string& id() const { return id_; }
  KeyId key() const { return key_; }
  std::span<const Task> tasks() const { return tasks_; }  // One for each prompt.
  const SamplingParams& sampling() const { return *tasks_.front().sampling; }
  const TextRules& text_rules() const { return *text_rules_; }
  const std::shared_ptr<const Grammar>& grammar() const { return grammar_; }  // Null if free.
  bool has_constraint() const { return has_constraint_; }  // On its answer, not only its calls.
  int vocab_size() const { return vocab_size_; }

  // How reasoning and tool calls are told from the answer. Null if all of the text is the answer.
  const ReplyRules* reply_rules() const { return reply_rules_.get(); }

  bool stream() const { return stream_; }
  bool wants_logprobs() const { return wants_logprobs_; }

  // How many logprobs are kept for each generated token: its own and its alternatives', or none.
  int logprobs_per_token() const {
    return wants_logprobs_ ? LogprobsPerPosition(sampling().num_top_logprobs) : 0;
  }

  // Choices are numbered through the request: those of the first prompt, then the second's.
  int choices_per_prompt() const { return tasks_.front().num_choices; }
  int num_choices() const { return static_cast<int>(tasks_.size()) * choices_per_prompt(); }
  int PromptOf(int choice) const { return choice / choices_per_prompt(); }
  const Task& TaskOf(int choice) const { return tasks_[PromptOf(choice)]; }

 private:
  friend class Validator;
  ValidRequest() = default;

  std::string id_;
  KeyId key_ = KeyId::kNone;
  std::vector<Task> tasks_;
  std::unique_ptr<const TextRules> text_rules_;
  std::shared_ptr<const Grammar> grammar_;
  std::shared_ptr<const ReplyRules> reply_rules_;
  int vocab_size_ = 0;
  bool stream_ = true;
  bool has_constraint_ = false;
  bool wants_logprobs_ = false;
};

}  // namespace cistern
