#include "scheduler/bench/reply_trace.h"

#include <algorithm>
#include <utility>

#include "common/units.h"
#include "common/utf8.h"
#include "scheduler/bench/json_member.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

constexpr size_t kMaxLineBytes = 16 * kMiB;
constexpr size_t kKeptBodyBytes = 4 * kKiB;
constexpr size_t kQuotedBytes = 200;

std::string ErrorMessage(std::string_view body) {
  const JsonValue reply = JsonValue::Parse(body).value_or(JsonValue());
  const JsonValue error = MemberOf(reply, "error");
  for (const JsonValue place : {MemberOf(error, "message"), error, MemberOf(reply, "message")}) {
    if (place.is(Type::kString)) return place.AsString();
  }
  std::string start = ToValidUtf8(body.substr(0, kQuotedBytes));
  std::ranges::replace_if(start, [](unsigned char byte) { return byte < ' '; }, ' ');
  return start;
}

// A token can have no text, as when it is part of a character. But an empty event that opens a chat
// or closes a choice is no token.
bool HasOutput(JsonValue choice) {
  const JsonValue delta = MemberOf(choice, "delta");
  const bool is_marker = !MemberOf(choice, "finish_reason").is(Type::kNull) ||
                         !MemberOf(delta, "role").is(Type::kNull);
  return !is_marker || !TextOf(MemberOf(choice, "text")).empty() ||
         !TextOf(MemberOf(delta, "content")).empty();
}

}  // namespace

absl::Status HttpFailure(int http_status, std::string_view body) {
  return absl::UnknownError(fmt::format("HTTP {}: {}", http_status, ErrorMessage(body)));
}

void TraceRecorder::Add(std::string_view bytes, double now_seconds) {
  start_ += bytes.substr(0, kKeptBodyBytes - start_.size());
  for (size_t end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    AddLine(std::exchange(line_, {}).append(bytes.substr(0, end)), now_seconds);
    bytes.remove_prefix(end + 1);
  }
  if (line_.size() < kMaxLineBytes) line_ += bytes;
}

void TraceRecorder::AddLine(std::string_view line, double now_seconds) {
  constexpr std::string_view kField = "data:";
  if (!line.starts_with(kField)) return;
  line.remove_prefix(kField.size());
  const absl::StatusOr<JsonValue> event = JsonValue::Parse(line);
  if (!event.ok()) {
    if (line.find("[DONE]") <= 1) return;
    trace_.status.Update(Invalid("an event is not JSON:{}", ErrorMessage(line)));
    return;
  }
  if (!MemberOf(*event, "error").is(Type::kNull)) {
    trace_.status.Update(Invalid("the stream failed: {}", ErrorMessage(line)));
  }
  for (const JsonValue choice : MemberOf(*event, "choices")) {
    const bool ends = !MemberOf(choice, "finish_reason").is(Type::kNull);
    // A reply of one token with no text still has a first token.
    if (HasOutput(choice) || (ends && trace_.token_seconds.empty())) {
      trace_.token_seconds.push_back(now_seconds);
    }
    finished_ |= ends;
  }
  if (const JsonValue usage = MemberOf(*event, "usage"); usage.is(Type::kObject)) {
    trace_.num_prompt_tokens = MemberOf(usage, "prompt_tokens").AsInt();
    trace_.num_output_tokens = MemberOf(usage, "completion_tokens").AsInt();
    trace_.num_cached_tokens =
        MemberOf(MemberOf(usage, "prompt_tokens_details"), "cached_tokens").AsInt().value_or(0);
  }
}

ReplyTrace TraceRecorder::Finish(const absl::Status& transfer, int http_status,
                                 double now_seconds) && {
  AddLine(line_, now_seconds);
  trace_.ended_seconds = now_seconds;
  trace_.status.Update(transfer);
  if (http_status != 200) trace_.status.Update(HttpFailure(http_status, start_));
  if (!finished_) trace_.status.Update(Invalid("the reply had no event with a finish_reason"));
  return std::move(trace_);
}

}  // namespace cistern
