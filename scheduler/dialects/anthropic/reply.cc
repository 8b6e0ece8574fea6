#include "scheduler/dialects/anthropic/reply.h"

#include <optional>
#include <string_view>
#include <utility>

#include "scheduler/dialects/reply_items.h"
#include "scheduler/dialects/server_events.h"

namespace cistern::anthropic {
namespace {

using Kind = ReplyItem::Kind;
using Step = ItemReader::Step;

// Nothing checks it. Clients drop a thinking block from the history if its signature is empty.
constexpr std::string_view kSignature = "unsigned";

// What the API calls a kind of item, and the fields that hold its text.
struct Names {
  std::string_view block;
  std::string_view block_field;
  std::string_view delta;
  std::string_view delta_field;
};

Names NamesOf(Kind kind) {
  switch (kind) {
    case Kind::kReasoning:
      return {"thinking", "thinking", "thinking_delta", "thinking"};
    case Kind::kCall:
      return {"tool_use", "input", "input_json_delta", "partial_json"};
    case Kind::kAnswer:
      break;
  }
  return {"text", "text", "text_delta", "text"};
}

std::string_view ErrorTypeOf(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 408:
    case 504:
      return "timeout_error";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

// Up to the first block of `content`.
void BeginMessage(const ReplyContext& reply) {
  JsonWriter& json = reply.json;
  json.BeginObject().Key("id").BeginString().AddToString("msg_");
  json.AddToString(reply.request().id()).EndString();
  json.Key("type").String("message").Key("role").String("assistant");
  json.Key("model").String(reply.model.name).Key("content").BeginArray();
}

// Up to the value that holds the item's text.
void BeginBlock(JsonWriter& json, const ReplyItem& item, std::string_view signature) {
  const Names names = NamesOf(item.kind);
  json.BeginObject().Key("type").String(names.block);
  if (item.kind == Kind::kReasoning) json.Key("signature").String(signature);
  if (item.kind == Kind::kCall)
    json.Key("id").String(item.call_id).Key("name").String(item.tool_name);
  json.Key(names.block_field);
}

void EndEmptyBlock(JsonWriter& json, Kind kind) {
  (kind == Kind::kCall ? json.BeginObject().EndObject() : json.String("")).EndObject();
}

// Anthropic leaves the cached tokens out of `input_tokens`.
void WriteUsage(JsonWriter& json, const FinishEvent& finish) {
  json.Key("usage").BeginObject();
  json.Key("input_tokens").Int(finish.num_prompt_tokens - finish.num_cached_tokens);
  json.Key("cache_read_input_tokens").Int(finish.num_cached_tokens);
  json.Key("cache_creation_input_tokens").Int(0);
  json.Key("output_tokens").Int(finish.num_generated_tokens);
  json.Key("output_tokens_details").BeginObject();
  json.Key("thinking_tokens").Int(finish.num_reasoning_tokens).EndObject().EndObject();
}

// Reads on to the end of the item with this index.
bool IsWhole(ItemReader& items, int index) {
  while (const std::optional<Step> step = items.Next()) {
    if (step == Step::kEnd && items.item().index == index) break;
  }
  return items.item().is_whole;
}

// Begins an event about the item's block.
JsonWriter& BeginBlockEvent(JsonWriter& json, std::string_view type, const ReplyItem& item) {
  return BeginTypedEvent(json, type).Key("index").Int(item.index);
}

ReplyCoroutine WriteBlockDelta(JsonWriter& json, const ReplyItem& item, std::string_view type,
                               std::string_view field, std::string_view text) {
  BeginBlockEvent(json, "content_block_delta", item);
  json.Key("delta").BeginObject().Key("type").String(type).Key(field);
  co_yield WriteLongString(json, text);
  EndServerEvent(json.EndObject().EndObject());
}

class Writer final : public ReplyWriter {
 public:
  explicit Writer(const ReplyOptions& options) : options_(options) {}

  int64_t HeldBytes(const ValidRequest& request) const override {
    return (request.stream() ? 1 : 2) * ItemReader::MemoryBytes(request);
  }

  ReplyCoroutine WriteWhole(const ReplyContext& reply) override {
    JsonWriter& json = reply.json;
    ItemReader& items = items_.emplace(reply.request());
    // Arguments are written as JSON and not as a string, so those that were cut short must be
    // known, and left out, before any of them is written.
    ItemReader ahead(reply.request());
    items.Read(reply.generation.output(0));
    ahead.Read(reply.generation.output(0));
    BeginMessage(reply);
    while (items.NextItem()) {
      if (json.full()) co_yield Progress::kMore;
      const ReplyItem& item = items.item();
      BeginBlock(json, item, kSignature);
      if (Omits(item) || (item.kind == Kind::kCall && !IsWhole(ahead, item.index))) {
        EndEmptyBlock(json, item.kind);
        continue;
      }
      if (item.kind == Kind::kCall) {
        while (items.Next() == Step::kText) co_yield AddRawJson(json, items.text());
      } else {
        co_yield WriteItemText(json, items);
      }
      json.EndObject();
    }
    json.EndArray();
    co_yield WriteStop(json);
    WriteUsage(json, *items.finish());
    json.EndObject();
  }

  ReplyCoroutine WriteDelta(const ReplyContext& reply, const Delta& delta) override {
    if (!items_) StartStream(reply);
    items_->Read(delta);
    while (const std::optional<Step> step = items_->Next()) {
      if (reply.json.full()) co_yield Progress::kMore;
      co_yield WriteStep(reply.json, *step);
    }
  }

  ReplyCoroutine WriteStreamEnd(const ReplyContext& reply, const absl::Status& ending) override {
    JsonWriter& json = reply.json;
    if (!ending.ok()) {
      BeginServerEvent(json.Raw("event: error\n"));
      ReplyCoroutine error = anthropic::WriteError(json, ToHttpError(ending));
      co_yield std::move(error);
      EndServerEvent(json);
      co_return;
    }
    BeginTypedEvent(json, "message_delta").Key("delta").BeginObject();
    co_yield WriteStop(json);
    WriteUsage(json.EndObject(), *items_->finish());
    EndServerEvent(json.EndObject());
    EndServerEvent(BeginTypedEvent(json, "message_stop").EndObject());
  }

 private:
  bool Omits(const ReplyItem& item) const {
    return item.kind == Kind::kReasoning && options_.omits_thinking;
  }

  // How much of the prompt was cached is known only at the end, which gives the usage again.
  void StartStream(const ReplyContext& reply) {
    JsonWriter& json = reply.json;
    items_.emplace(reply.request());
    BeginTypedEvent(json, "message_start").Key("message");
    BeginMessage(reply);
    json.EndArray().Key("stop_reason").Null().Key("stop_sequence").Null();
    FinishEvent so_far;
    so_far.num_prompt_tokens = static_cast<int>(reply.request().TaskOf(0).prompt.size());
    WriteUsage(json, so_far);
    EndServerEvent(json.EndObject().EndObject());
  }

  ReplyCoroutine WriteStep(JsonWriter& json, Step step) const {
    const ReplyItem& item = items_->item();
    const Names names = NamesOf(item.kind);
    switch (step) {
      case Step::kBegin:
        BeginBlockEvent(json, "content_block_start", item).Key("content_block");
        BeginBlock(json, item, "");
        EndEmptyBlock(json, item.kind);
        EndServerEvent(json.EndObject());
        break;
      case Step::kText:
        if (Omits(item)) break;
        co_yield WriteBlockDelta(json, item, names.delta, names.delta_field, items_->text());
        break;
      case Step::kEnd:
        if (item.kind == Kind::kReasoning) {
          co_yield WriteBlockDelta(json, item, "signature_delta", "signature", kSignature);
        }
        EndServerEvent(BeginBlockEvent(json, "content_block_stop", item).EndObject());
        break;
    }
  }

  ReplyCoroutine WriteStop(JsonWriter& json) const {
    const FinishEvent& finish = *items_->finish();
    json.Key("stop_reason");
    if (finish.stop_string) {
      json.String("stop_sequence").Key("stop_sequence");
      co_yield WriteLongString(json, *finish.stop_string);
      co_return;
    }
    switch (finish.reason) {
      case FinishReason::kStop:
        json.String("end_turn");
        break;
      case FinishReason::kToolCalls:
        json.String("tool_use");
        break;
      case FinishReason::kLength:
        json.String(finish.num_generated_tokens < options_.max_tokens
                        ? "model_context_window_exceeded"
                        : "max_tokens");
        break;
      case FinishReason::kAbort:  // The API has no name for it.
        json.Null();
        break;
    }
    json.Key("stop_sequence").Null();
  }

  ReplyOptions options_;
  std::optional<ItemReader> items_;
};

}  // namespace

std::unique_ptr<ReplyWriter> MakeWriter(const ReplyOptions& options) {
  return std::make_unique<Writer>(options);
}

ReplyCoroutine WriteError(JsonWriter& json, HttpError error) {
  json.BeginObject().Key("type").String("error").Key("error").BeginObject();
  json.Key("type").String(ErrorTypeOf(error.status)).Key("message").BeginString();
  // Clients look for these words, and then shorten the conversation.
  if (error.code == "context_length_exceeded") json.AddToString("prompt is too long. ");
  co_yield AddToLongString(json, error.message);
  json.EndString().EndObject().EndObject();
}

}  // namespace cistern::anthropic
