// What the replies of completions and chat completions share: all but the inside of a choice.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string_view>
#include <vector>

#include "scheduler/dialects/dialect.h"
#include "scheduler/dialects/openai/logprobs.h"
#include "scheduler/dialects/openai/reply_options.h"
#include "scheduler/dialects/usage.h"

namespace cistern::openai {

class Writer : public ReplyWriter {
 public:
  int64_t HeldBytes(const ValidRequest& request) const override;
  ReplyCoroutine WriteWhole(const ReplyContext& reply) final;
  int64_t num_reasoning_tokens() const final { return num_reasoning_tokens_; }
  ReplyCoroutine WriteDelta(const ReplyContext& reply, const Delta& delta) final;
  ReplyCoroutine WriteStreamEnd(const ReplyContext& reply, const absl::Status& ending) final;

 protected:
  // What a route calls its replies.
  struct Names {
    std::string_view id_prefix;
    std::string_view whole_object;
    std::string_view stream_object;
  };

  // How much of a choice has been written.
  struct ChoiceProgress {
    bool begun = false;
    bool has_answer = false;  // Whether a chat has had text or a call.
    int num_tokens = 0;
    TextCursor cursor;
  };

  Writer(const Names& names, const ReplyOptions& options) : names_(names), options_(options) {}

  // An item of `choices`. `output` is the whole choice, or in a stream its next part.
  virtual ReplyCoroutine WriteChoice(const ReplyContext& reply, int choice,
                                     const ChoiceOutput& output, ChoiceProgress& progress) = 0;

  // In a stream, any server-sent events that go before the one for a choice's first delta.
  virtual ReplyCoroutine WriteBeforeFirstDelta(const ReplyContext& /*reply*/,
                                               const Delta& /*delta*/) {
    return {};
  }

  // In a whole reply, any fields between `choices` and `usage`.
  virtual ReplyCoroutine WriteAfterChoices(const ReplyContext& /*reply*/) { return {}; }

  const ReplyOptions& options() const { return options_; }

  // Opens an event of a stream, up to the start of the list `choices`.
  void BeginChunk(const ReplyContext& reply) const;

  // Closes it, after that list. Its choice has `num_tokens` so far, and `output` is the latest
  // part.
  void EndChunk(const ReplyContext& reply, int choice, const ChoiceOutput& output,
                int num_tokens) const;

  // vLLM's `prompt_token_ids` and `prompt_logprobs`, if the request asked for them.
  ReplyCoroutine WritePromptFields(const ReplyContext& reply, int choice) const;

  // Writes a choice's last fields, `token_ids` and those about its finish, and closes its object.
  ReplyCoroutine EndChoice(const ReplyContext& reply, const ChoiceOutput& output,
                           const std::optional<FinishEvent>& finish);

 private:
  // Opens the outermost object, and writes its fields up to the start of the list `choices`.
  void BeginEnvelope(const ReplyContext& reply) const;

  void WriteFinalUsage(const ReplyContext& reply, const Usage& usage) const;

  Names names_;
  ReplyOptions options_;
  std::time_t created_ = std::time(nullptr);
  int64_t num_reasoning_tokens_ = 0;  // Of the choices that have been written to their end.

  // Only for a stream.
  std::vector<ChoiceProgress> choices_;
  Usage usage_;
};

}  // namespace cistern::openai
