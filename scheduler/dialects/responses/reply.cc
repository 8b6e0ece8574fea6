#include "scheduler/dialects/responses/reply.h"

#include <optional>
#include <string_view>
#include <utility>

#include "scheduler/dialects/kept_output.h"
#include "scheduler/dialects/responses/objects.h"
#include "scheduler/dialects/server_events.h"

namespace cistern::responses {
namespace {

using Kind = ReplyItem::Kind;
using Step = ItemReader::Step;

// The types of the events that carry a kind of item's text, and the field that has all of it.
struct TextEvents {
  std::string_view delta;
  std::string_view done;
  std::string_view done_field;
};

TextEvents TextEventsOf(Kind kind) {
  switch (kind) {
    case Kind::kReasoning:
      return {"response.reasoning_text.delta", "response.reasoning_text.done", "text"};
    case Kind::kCall:
      return {"response.function_call_arguments.delta", "response.function_call_arguments.done",
              "arguments"};
    case Kind::kAnswer:
      break;
  }
  return {"response.output_text.delta", "response.output_text.done", "text"};
}

// Writes a stream's events. Three of them repeat an item's text when it ends, and the last repeats
// everything. Text has no useful bound for each token, so the tokens are kept instead. Each of the
// three has a reader that trails the first, so the work does not grow with the number of items.
class Stream {
 public:
  static constexpr int kNumReaders = 4;

  Stream(const ReplyContext& reply, const Envelope& envelope)
      : reply_(reply),
        json_(reply.json),
        envelope_(envelope),
        items_(reply.request()),
        for_text_(reply.request()),
        for_content_(reply.request()),
        for_item_(reply.request()) {
    for (ItemReader* reader : {&items_, &for_text_, &for_content_, &for_item_}) {
      reader->Read(output_);
    }
  }

  ReplyCoroutine WriteDelta(const Delta& delta) {
    if (num_events_ == 0) co_yield WriteStart();
    KeepDelta(reply_.request(), delta, output_);
    while (const std::optional<Step> step = items_.Next()) {
      if (json_.full()) co_yield Progress::kMore;
      co_yield WriteStep(*step);
    }
  }

  ReplyCoroutine WriteEnd(const absl::Status& ending) {
    if (num_events_ == 0) co_yield WriteStart();
    if (!ending.ok()) co_yield WriteErrorEvent(ending);
    if (json_.full()) co_yield Progress::kMore;
    BeginEvent(fmt::format("response.{}", StatusOf(items_, ending))).Key("response");
    ItemReader from_start(reply_.request());
    from_start.Read(output_);
    co_yield WriteResponse(reply_, envelope_, from_start, ending);
    EndEvent();
  }

 private:
  const ReplyItem& item() const { return items_.item(); }

  ReplyCoroutine WriteStart() {
    co_yield WriteEmptyResponseEvent("response.created");
    co_yield WriteEmptyResponseEvent("response.in_progress");
  }

  ReplyCoroutine WriteEmptyResponseEvent(std::string_view type) {
    BeginEvent(type).Key("response");
    co_yield WriteEmptyResponse(reply_, envelope_);
    EndEvent();
  }

  ReplyCoroutine WriteStep(Step step) {
    if (step == Step::kBegin) return WriteItemAdded();
    return step == Step::kText ? WriteText() : WriteItemDone();
  }

  ReplyCoroutine WriteItemAdded() {
    BeginItemEvent("response.output_item.added").Key("item");
    WriteEmptyItem(reply_, item());
    EndEvent();
    if (item().kind == Kind::kCall) co_return;
    if (json_.full()) co_yield Progress::kMore;
    WriteEmptyContent(BeginContentEvent("response.content_part.added").Key("part"), item());
    EndEvent();
  }

  ReplyCoroutine WriteText() {
    BeginTextEvent(TextEventsOf(item().kind).delta).Key("delta");
    co_yield WriteLongString(json_, items_.text());
    EndEvent();
  }

  ReplyCoroutine WriteItemDone() {
    const TextEvents names = TextEventsOf(item().kind);
    BeginTextEvent(names.done).Key(names.done_field);
    co_yield WriteItemText(json_, CatchUp(for_text_));
    EndEvent();
    if (item().kind != Kind::kCall) {
      BeginContentEvent("response.content_part.done").Key("part");
      co_yield WriteContent(json_, CatchUp(for_content_));
      EndEvent();
    }
    BeginItemEvent("response.output_item.done").Key("item");
    co_yield WriteItem(reply_, CatchUp(for_item_));
    EndEvent();
  }

  // OpenAI's types put the error's fields in the event, but its client raises only if they are in
  // an `error`. So they are in both places.
  ReplyCoroutine WriteErrorEvent(const absl::Status& ending) {
    const HttpError error = ToHttpError(ending);
    BeginEvent("error").Key("code").Null().Key("param").Null().Key("message");
    co_yield WriteLongString(json_, error.message);
    json_.Key("error").BeginObject().Key("message");
    co_yield WriteLongString(json_, error.message);
    json_.EndObject();
    EndEvent();
  }

  // Moves a trailing reader to the beginning of the item that has just ended.
  ItemReader& CatchUp(ItemReader& reader) const {
    while (reader.item().index < item().index && reader.NextItem()) {
    }
    return reader;
  }

  JsonWriter& BeginEvent(std::string_view type) {
    return BeginTypedEvent(json_, type).Key("sequence_number").Int(num_events_++);
  }

  JsonWriter& BeginItemEvent(std::string_view type) {
    return BeginEvent(type).Key("output_index").Int(item().index);
  }

  JsonWriter& BeginContentEvent(std::string_view type) {
    BeginItemEvent(type).Key("item_id");
    WriteItemId(reply_, item());
    return item().kind == Kind::kCall ? json_ : json_.Key("content_index").Int(0);
  }

  JsonWriter& BeginTextEvent(std::string_view type) {
    BeginContentEvent(type);
    return item().kind == Kind::kAnswer ? json_.Key("logprobs").BeginArray().EndArray() : json_;
  }

  void EndEvent() { EndServerEvent(json_.EndObject()); }

  const ReplyContext reply_;
  JsonWriter& json_;
  const Envelope& envelope_;
  int64_t num_events_ = 0;
  ChoiceOutput output_;  // So far.
  ItemReader items_;
  ItemReader for_text_;
  ItemReader for_content_;
  ItemReader for_item_;
};

class Writer final : public ReplyWriter {
 public:
  explicit Writer(std::string settings) : envelope_{.settings = std::move(settings)} {}

  int64_t HeldBytes(const ValidRequest& request) const override {
    const int num_readers = 1 + (request.stream() ? Stream::kNumReaders : 0);
    return static_cast<int64_t>(envelope_.settings.capacity()) +
           num_readers * ItemReader::MemoryBytes(request);
  }

  int64_t HeldBytesPerToken(const ValidRequest& request) const override {
    return request.stream() ? KeptBytesPerToken(request) : 0;
  }

  ReplyCoroutine WriteWhole(const ReplyContext& reply) override {
    const absl::Status ending;
    ItemReader items(reply.request());
    items.Read(reply.generation.output(0));
    co_yield WriteResponse(reply, envelope_, items, ending);
    num_reasoning_tokens_ = items.finish()->num_reasoning_tokens;
  }

  int64_t num_reasoning_tokens() const override { return num_reasoning_tokens_; }

  ReplyCoroutine WriteDelta(const ReplyContext& reply, const Delta& delta) override {
    return StreamFor(reply).WriteDelta(delta);
  }

  ReplyCoroutine WriteStreamEnd(const ReplyContext& reply, const absl::Status& ending) override {
    return StreamFor(reply).WriteEnd(ending);
  }

 private:
  Stream& StreamFor(const ReplyContext& reply) {
    if (stream_ == nullptr) stream_ = std::make_unique<Stream>(reply, envelope_);
    return *stream_;
  }

  Envelope envelope_;
  std::unique_ptr<Stream> stream_;
  int64_t num_reasoning_tokens_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> MakeWriter(std::string settings) {
  return std::make_unique<Writer>(std::move(settings));
}

}  // namespace cistern::responses
