#include "scheduler/dialects/openai/chat_reply.h"

#include <optional>
#include <utility>
#include <variant>

#include "scheduler/dialects/choice_text.h"
#include "scheduler/dialects/openai/reply.h"
#include "scheduler/dialects/server_events.h"

namespace cistern::openai {
namespace {

class ChatWriter final : public Writer {
 public:
  ChatWriter(const ReplyOptions& options, const MessageOptions& message)
      : Writer({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, options),
        message_(message) {}

 private:
  ReplyCoroutine WriteChoice(const ReplyContext& reply, int choice, const ChoiceOutput& output,
                             ChoiceProgress& progress) override {
    JsonWriter& json = reply.json;
    const ValidRequest& request = reply.request();
    BeginMessage(reply, choice);
    if (!request.stream()) json.Key("role").String("assistant");
    std::optional<FinishEvent> finish;
    if (request.reply_rules() == nullptr) {
      json.Key("content").BeginString();
      co_yield AddChoiceText(json, reply.generation.reader(choice), output, finish);
      json.EndString();
    } else if (request.stream()) {
      co_yield WriteMessageDeltas(reply, choice, output, progress, finish);
    } else {
      co_yield WriteMessage(reply, message_, choice, finish);
    }
    json.EndObject().Key("logprobs");
    if (request.wants_logprobs()) {
      co_yield WriteChatLogprobs(reply, options(), output);
    } else {
      json.Null();
    }
    co_yield EndChoice(reply, output, finish);
  }

  // Gives each event a chunk of its own, as OpenAI does, since clients look at only one part of a
  // delta. The last chunk is left open, for the logprobs and the finish.
  ReplyCoroutine WriteMessageDeltas(const ReplyContext& reply, int choice,
                                    const ChoiceOutput& output, ChoiceProgress& progress,
                                    std::optional<FinishEvent>& finish) const {
    JsonWriter& json = reply.json;
    bool has_event = false;
    OutputEvents events = reply.generation.reader(choice).Read(output);
    while (const std::optional<OutputEvent> event = events.Next()) {
      if (std::exchange(has_event, true)) {
        EndBareChoice(json);
        EndChunk(reply, choice, output, progress.num_tokens);
        if (json.full()) co_yield Progress::kMore;
        BeginChunk(reply);
        BeginMessage(reply, choice);
      }
      if (const auto* last = std::get_if<FinishEvent>(&*event)) finish = *last;
      co_yield WriteMessageDelta(json, message_, *event, progress.has_answer);
    }
    if (!has_event) WriteEmptyContent(json, message_);
  }

  // A choice begins with an event that has only the role, because OpenAI's client would count any
  // logprobs in that event twice. It waits for the first delta: benchmarks time the first event.
  // That client also needs the choices to begin in order, whichever has a token first.
  ReplyCoroutine WriteBeforeFirstDelta(const ReplyContext& reply, const Delta& delta) override {
    JsonWriter& json = reply.json;
    for (; num_begun_ <= delta.choice; ++num_begun_) {
      BeginChunk(reply);
      BeginMessage(reply, num_begun_);
      WriteEmptyContent(json.Key("role").String("assistant"), message_);
      EndBareChoice(json);
      if (num_begun_ == 0) co_yield WritePromptFields(reply, 0);
      EndChunk(reply, num_begun_, delta, 0);
      if (json.full()) co_yield Progress::kMore;
    }
  }

  // A chat has one prompt, so vLLM puts its fields beside `choices`, and not in each choice.
  ReplyCoroutine WriteAfterChoices(const ReplyContext& reply) override {
    return WritePromptFields(reply, 0);
  }

  // Opens a choice, and its message or delta.
  static void BeginMessage(const ReplyContext& reply, int choice) {
    reply.json.BeginObject().Key("index").Int(choice);
    reply.json.Key(reply.request().stream() ? "delta" : "message").BeginObject();
  }

  // Closes a delta that has no tokens of its own, its choice, and the list of choices.
  static void EndBareChoice(JsonWriter& json) {
    json.EndObject().Key("logprobs").Null().Key("finish_reason").Null().EndObject().EndArray();
  }

  MessageOptions message_;
  int num_begun_ = 0;  // The choices of a stream that have had their role.
};

}  // namespace

std::unique_ptr<ReplyWriter> MakeChatWriter(const ReplyOptions& options,
                                            const MessageOptions& message) {
  return std::make_unique<ChatWriter>(options, message);
}

}  // namespace cistern::openai
