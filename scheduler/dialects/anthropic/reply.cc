#include "scheduler/dialects/anthropic/reply.h"

#include <optional>
#include <string_view>
#include <utility>

#include "scheduler/dialects/reply_parts.h"
#include "scheduler/dialects/server_events.h"

namespace cistern::anthropic {
namespace {

using Kind = ReplyPart::Kind;
using Step = PartReader::Step;

// Nothing checks it. Clients drop a thinking block from the history if its signature is empty.
constexpr std::string_view kSignature = "unsigned";

// What the API calls a kind of part, and the fields that hold its text.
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

// Up to the value that holds the part's text.
void BeginBlock(JsonWriter& json, const ReplyPart& part, std::string_view signature) {
  const Names names = NamesOf(part.kind);
  json.BeginObject().Key("type").String(names.block);
  if (part.kind == Kind::kReasoning) json.Key("signature").String(signature);
  if (part.kind == Kind::kCall)
    json.Key("id").String(part.call_id).Key("name").String(part.tool_name);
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

// Reads on to the end of the part with this index.
bool IsWhole(PartReader& parts, int index) {
  while (const std::optional<Step> step = parts.Next()) {
    if (step == Step::kEnd && parts.part().index == index) break;
  }
  return parts.part().is_whole;
}

// Begins an event about the part's block.
JsonWriter& BeginBlockEvent(JsonWriter& json, std::string_view type, const ReplyPart& part) {
  return BeginTypedEvent(json, type).Key("index").Int(part.index);
}

ReplyCoroutine WriteBlockDelta(JsonWriter& json, const ReplyPart& part, std::string_view type,
                               std::string_view field, std::string_view text) {
  BeginBlockEvent(json, "content_block_delta", part);
  json.Key("delta").BeginObject().Key("type").String(type).Key(field);
  co_yield WriteLongString(json, text);
  EndServerEvent(json.EndObject().EndObject());
}

class Writer final : public ReplyWriter {
 public:
  explicit Writer(const ReplyOptions& options) : options_(options) {}

  int64_t HeldBytes(const ValidRequest& request) const override {
    return (request.stream() ? 1 : 2) * PartReader::MemoryBytes(request);
  }

  ReplyCoroutine WriteWhole(const ReplyContext& reply) override {
    JsonWriter& json = reply.json;
    PartReader& parts = parts_.emplace(reply.request());
    // Arguments are written as JSON and not as a string, so those that were cut short must be
    // known, and left out, before any of them is written.
    PartReader ahead(reply.request());
    parts.Read(reply.generation.output(0));
    ahead.Read(reply.generation.output(0));
    BeginMessage(reply);
    while (parts.NextPart()) {
      if (json.full()) co_yield Progress::kMore;
      const ReplyPart& part = parts.part();
      BeginBlock(json, part, kSignature);
      if (Omits(part) || (part.kind == Kind::kCall && !IsWhole(ahead, part.index))) {
        EndEmptyBlock(json, part.kind);
        continue;
      }
      if (part.kind == Kind::kCall) {
        while (parts.Next() == Step::kText) co_yield AddRawJson(json, parts.text());
      } else {
        co_yield WritePartText(json, parts);
      }
      json.EndObject();
    }
    json.EndArray();
    co_yield WriteStop(json);
    WriteUsage(json, *parts.finish());
    json.EndObject();
  }

  ReplyCoroutine WriteDelta(const ReplyContext& reply, const Delta& delta) override {
    if (!parts_) StartStream(reply);
    parts_->Read(delta);
    while (const std::optional<Step> step = parts_->Next()) {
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
    WriteUsage(json.EndObject(), *parts_->finish());
    EndServerEvent(json.EndObject());
    EndServerEvent(BeginTypedEvent(json, "message_stop").EndObject());
  }

 private:
  bool Omits(const ReplyPart& part) const {
    return part.kind == Kind::kReasoning && options_.omits_thinking;
  }

  // How much of the prompt was cached is known only at the end, which gives the usage again.
  void StartStream(const ReplyContext& reply) {
    JsonWriter& json = reply.json;
    parts_.emplace(reply.request());
    BeginTypedEvent(json, "message_start").Key("message");
    BeginMessage(reply);
    json.EndArray().Key("stop_reason").Null().Key("stop_sequence").Null();
    FinishEvent so_far;
    so_far.num_prompt_tokens = static_cast<int>(reply.request().TaskOf(0).prompt.size());
    WriteUsage(json, so_far);
    EndServerEvent(json.EndObject().EndObject());
  }

  ReplyCoroutine WriteStep(JsonWriter& json, Step step) const {
    const ReplyPart& part = parts_->part();
    const Names names = NamesOf(part.kind);
    switch (step) {
      case Step::kBegin:
        BeginBlockEvent(json, "content_block_start", part).Key("content_block");
        BeginBlock(json, part, "");
        EndEmptyBlock(json, part.kind);
        EndServerEvent(json.EndObject());
        break;
      case Step::kText:
        if (Omits(part)) break;
        co_yield WriteBlockDelta(json, part, names.delta, names.delta_field, parts_->text());
        break;
      case Step::kEnd:
        if (part.kind == Kind::kReasoning) {
          co_yield WriteBlockDelta(json, part, "signature_delta", "signature", kSignature);
        }
        EndServerEvent(BeginBlockEvent(json, "content_block_stop", part).EndObject());
        break;
    }
  }

  ReplyCoroutine WriteStop(JsonWriter& json) const {
    const FinishEvent& finish = *parts_->finish();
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
  std::optional<PartReader> parts_;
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
