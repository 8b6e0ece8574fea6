#include "scheduler/dialects/responses/objects.h"

namespace cistern::responses {
namespace {

using Kind = ReplyItem::Kind;

std::string_view IdPrefixOf(Kind kind) {
  if (kind == Kind::kCall) return "fc_";
  return kind == Kind::kReasoning ? "rs_" : "msg_";
}

// Up to the value of `arguments` or `content`.
void BeginItem(const ReplyContext& reply, const ReplyItem& item) {
  JsonWriter& json = reply.json;
  json.BeginObject().Key("id");
  WriteItemId(reply, item);
  json.Key("type");
  switch (item.kind) {
    case Kind::kReasoning:
      json.String("reasoning").Key("summary").BeginArray().EndArray().Key("content");
      break;
    case Kind::kAnswer:
      json.String("message").Key("role").String("assistant").Key("content");
      break;
    case Kind::kCall:
      json.String("function_call").Key("call_id").String(item.call_id);
      json.Key("name").String(item.tool_name).Key("arguments");
      break;
  }
}

// Up to the value of `text`.
JsonWriter& BeginContent(JsonWriter& json, const ReplyItem& item) {
  json.BeginObject().Key("type");
  if (item.kind == Kind::kReasoning) return json.String("reasoning_text").Key("text");
  json.String("output_text").Key("annotations").BeginArray().EndArray();
  return json.Key("logprobs").BeginArray().EndArray().Key("text");
}

// Up to the first item of `output`.
ReplyCoroutine BeginResponse(const ReplyContext& reply, const Envelope& envelope) {
  JsonWriter& json = reply.json;
  json.BeginObject().Key("id").BeginString().AddToString("resp_");
  json.AddToString(reply.request().id()).EndString().Key("object").String("response");
  json.Key("created_at").Int(envelope.created).Key("model").String(reply.model.name);
  json.Key("store").Bool(false).Raw(",");
  co_yield AddRawJson(json, envelope.settings);
  json.Key("output").BeginArray();
}

void WriteUsage(JsonWriter& json, const FinishEvent& finish) {
  json.BeginObject().Key("input_tokens").Int(finish.num_prompt_tokens);
  json.Key("input_tokens_details").BeginObject().Key("cached_tokens").Int(finish.num_cached_tokens);
  json.Key("cache_write_tokens").Int(0).EndObject();
  json.Key("output_tokens").Int(finish.num_generated_tokens);
  json.Key("output_tokens_details").BeginObject();
  json.Key("reasoning_tokens").Int(finish.num_reasoning_tokens).EndObject();
  json.Key("total_tokens").Int(finish.num_prompt_tokens + finish.num_generated_tokens).EndObject();
}

// The API has no reason that stands for an abort.
void WriteIncompleteDetails(JsonWriter& json, const Finish& finish) {
  if (finish.reason == FinishReason::kLength) {
    json.BeginObject().Key("reason").String("max_output_tokens").EndObject();
  } else {
    json.Null();
  }
}

void EndWithoutUsage(JsonWriter& json) {
  json.Key("incomplete_details").Null().Key("usage").Null().EndObject();
}

}  // namespace

ReplyCoroutine WriteEmptyResponse(const ReplyContext& reply, const Envelope& envelope) {
  co_yield BeginResponse(reply, envelope);
  EndWithoutUsage(reply.json.EndArray().Key("status").String("in_progress").Key("error").Null());
}

ReplyCoroutine WriteResponse(const ReplyContext& reply, const Envelope& envelope, ItemReader& items,
                             const absl::Status& ending) {
  JsonWriter& json = reply.json;
  co_yield BeginResponse(reply, envelope);
  while (items.NextItem()) {
    if (json.full()) co_yield Progress::kMore;
    co_yield WriteItem(reply, items);
  }
  json.EndArray().Key("status").String(StatusOf(items, ending)).Key("error");
  if (!ending.ok()) {
    const HttpError error = ToHttpError(ending);
    json.BeginObject().Key("code").String(error.status == 400 ? "invalid_prompt" : "server_error");
    json.Key("message");
    co_yield WriteLongString(json, error.message);
    EndWithoutUsage(json.EndObject());
    co_return;
  }
  WriteIncompleteDetails(json.Null().Key("incomplete_details"), *items.finish());
  WriteUsage(json.Key("usage"), *items.finish());
  json.EndObject();
}

std::string_view StatusOf(const ItemReader& items, const absl::Status& ending) {
  if (!ending.ok()) return "failed";
  return IsCutShort(*items.finish()) ? "incomplete" : "completed";
}

void WriteItemId(const ReplyContext& reply, const ReplyItem& item) {
  reply.json.BeginString().AddToString(IdPrefixOf(item.kind)).AddToString(reply.request().id());
  reply.json.AddToString("_").AddToString(std::to_string(item.index)).EndString();
}

void WriteEmptyItem(const ReplyContext& reply, const ReplyItem& item) {
  JsonWriter& json = reply.json;
  BeginItem(reply, item);
  (item.kind == Kind::kCall ? json.String("") : json.BeginArray().EndArray()).Key("status");
  json.String("in_progress").EndObject();
}

void WriteEmptyContent(JsonWriter& json, const ReplyItem& item) {
  BeginContent(json, item).String("").EndObject();
}

ReplyCoroutine WriteItem(const ReplyContext& reply, ItemReader& items) {
  JsonWriter& json = reply.json;
  BeginItem(reply, items.item());
  if (items.item().kind == Kind::kCall) {
    co_yield WriteItemText(json, items);
  } else {
    json.BeginArray();
    co_yield WriteContent(json, items);
    json.EndArray();
  }
  json.Key("status").String(items.item().is_whole ? "completed" : "incomplete").EndObject();
}

ReplyCoroutine WriteContent(JsonWriter& json, ItemReader& items) {
  BeginContent(json, items.item());
  co_yield WriteItemText(json, items);
  json.EndObject();
}

}  // namespace cistern::responses
