#include "scheduler/batch/input/row.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/field_error.h"
#include "common/stable_hash.h"
#include "common/utf8.h"
#include "scheduler/api/batch_request.h"
#include "scheduler/dialects/fields.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;
using Members = std::vector<std::pair<std::string, JsonValue>>;

constexpr size_t kMaxModelBytes = 256;

absl::Status TooLong(int64_t num_bytes, int64_t max_bytes) {
  return absl::OutOfRangeError(fmt::format(
      "the row has {} bytes, and --max-request-bytes leaves room for {}", num_bytes, max_bytes));
}

absl::Status InvalidEncoding(std::string_view encoding) {
  if (encoding != kDefaultEncoding) {
    return Invalid("the row is not valid {}: mend it, or check the file's encoding", encoding);
  }
  return Invalid(
      "the row is not valid UTF-8: if the file is in another encoding, such as Windows-1252 or "
      "ISO-8859-1, name that with --encoding");
}

absl::Status ReadCustomId(JsonValue id, Row& row) {
  if (id.is(Type::kString)) {
    row.custom_id = id.AsString();
  } else if (id.is(Type::kNumber)) {
    row.custom_id = id.text();
  } else if (!id.is(Type::kNull)) {
    return WrongType(id, "custom_id", "a string or a number");
  }
  return absl::OkStatus();
}

// Searches a row that is broken or truncated, and so cannot be parsed. The key cannot match inside
// a string, where its quotes would be escaped.
JsonValue FindCustomId(std::string_view start) {
  constexpr std::string_view kKey = R"("custom_id")";
  constexpr size_t kMaxIdBytes = 256;
  const size_t colon = start.find(':', start.find(kKey));
  if (colon == std::string_view::npos) return {};
  const std::string_view rest = start.substr(colon + 1, kMaxIdBytes);
  for (size_t end = 0; end < rest.size(); ++end) {
    if (rest[end] != ',' && rest[end] != '}') continue;
    if (const auto id = JsonValue::Parse(rest.substr(0, end)); id.ok()) return *id;
  }
  return {};
}

// Builds a body from a row's own members, and then the defaults for those that it lacks.
class BodyWriter {
 public:
  explicit BodyWriter(const Members& members) : members_(members) {
    for (const auto& [name, value] : members) Add(name, value.text());
  }

  bool Has(std::string_view name) const {
    return std::ranges::any_of(members_, [&](const auto& member) { return member.first == name; });
  }

  void Add(std::string_view name, std::string_view value) {
    text_ += text_.empty() ? '{' : ',';
    text_ += JsonWriter().Key(name).Take();
    text_ += value;
  }

  std::string Finish(const RowDefaults& defaults, const Row& row) {
    const char* limit = row.url == kResponsesUrl ? "max_output_tokens" : "max_tokens";
    if (defaults.max_tokens && !Has(limit) && !Has("max_completion_tokens")) {
      Add(limit, fmt::format("{}", *defaults.max_tokens));
    }
    if (defaults.temperature && !Has("temperature")) {
      Add("temperature", fmt::format("{}", *defaults.temperature));
    }
    if (!Has("seed")) {
      const std::string source = fmt::format("{} {}", row.number, defaults.job_seed);
      Add("seed", fmt::format("{}", StableHash().Add(source).value()));
    }
    text_ += '}';
    text_.shrink_to_fit();
    return std::move(text_);
  }

 private:
  const Members& members_;
  std::string text_;
};

// Returns the members of the body, whether the row is OpenAI's batch row or a bare body. Sets
// `row.url` if the row gives one.
absl::StatusOr<Members> OpenEnvelope(Fields& fields, Row& row) {
  std::string method = "POST";
  std::string url;
  fields.Read("method", method);
  fields.Read("url", url);
  if (!absl::EqualsIgnoreCase(method, "POST")) return FieldError("method", "must be POST");
  for (const std::string_view known : {kCompletionsUrl, kChatCompletionsUrl, kResponsesUrl}) {
    if (url == known) row.url = known;
  }
  if (row.url.empty() && !url.empty()) return UnknownBatchUrl();

  const JsonValue body = fields.Take("body");
  if (body.is(Type::kNull)) {
    Members members = fields.TakeRest();
    RETURN_IF_ERROR(fields.Finish());
    return members;
  }
  RETURN_IF_ERROR(fields.Finish());
  Fields body_fields(body);
  Members members = body_fields.TakeRest();
  RETURN_IF_ERROR(body_fields.Finish());
  return members;
}

absl::Status ParseJsonRow(std::string_view text, const RowDefaults& defaults, Row& row) {
  const absl::StatusOr<JsonValue> json = JsonValue::Parse(text);
  if (!json.ok()) return Invalid("the row is not valid JSON ({})", MessageOf(json.status()));
  if (!json->is(Type::kObject)) return WrongType(*json, "row", "an object");
  Fields fields(*json);
  RETURN_IF_ERROR(ReadCustomId(fields.Take("custom_id"), row));
  ASSIGN_OR_RETURN(const Members members, OpenEnvelope(fields, row));
  for (const auto& [name, value] : members) {
    if (name == "model") row.model = value.text().substr(0, kMaxModelBytes);
  }
  BodyWriter body(members);
  if (row.url.empty()) {
    if (body.Has("prompt") == body.Has("messages")) {
      return Invalid(R"(the row needs either "prompt" or "messages")");
    }
    row.url = body.Has("prompt") ? kCompletionsUrl : kChatCompletionsUrl;
  }
  row.body = body.Finish(defaults, row);
  return absl::OkStatus();
}

absl::Status ParseTextRow(std::string_view text, const RowDefaults& defaults, int64_t max_bytes,
                          Row& row) {
  // Escaping can make the text six times as long, so it is written and measured in pieces.
  JsonWriter json;
  std::string prompt;
  ReplyCoroutine writing = WriteLongString(json, text);
  int64_t num_bytes = 0;
  for (bool more = true; more;) {
    more = writing.Resume() != Progress::kDone;
    const std::string piece = json.Take();
    num_bytes += std::ssize(piece);
    if (num_bytes <= max_bytes) prompt += piece;
  }
  if (num_bytes > max_bytes) return TooLong(num_bytes, max_bytes);
  const Members none;
  BodyWriter body(none);
  body.Add("prompt", std::exchange(prompt, {}));
  row.url = kCompletionsUrl;
  row.body = body.Finish(defaults, row);
  return absl::OkStatus();
}

absl::Status Parse(const RowText& text, const RowDefaults& defaults, int64_t max_bytes, Row& row) {
  const bool is_json = text.format == InputFormat::kJson;
  if (text.num_bytes > max_bytes || !IsValidUtf8(text.text)) {
    if (is_json) ReadCustomId(FindCustomId(text.text), row).IgnoreError();
    if (text.num_bytes > max_bytes) return TooLong(text.num_bytes, max_bytes);
    return InvalidEncoding(text.encoding);
  }
  return is_json ? ParseJsonRow(text.text, defaults, row)
                 : ParseTextRow(text.text, defaults, max_bytes, row);
}

}  // namespace

Row ParseRow(const RowText& text, const RowDefaults& defaults, int64_t max_bytes) {
  Row row{.number = text.number,
          .is_item = text.is_item,
          .location = text.is_item ? fmt::format("line {}, item {}", text.line, text.number)
                                   : fmt::format("line {}", text.line),
          .custom_id = fmt::format("line-{}", text.is_item ? text.number : text.line)};
  absl::Status status = Parse(text, defaults, max_bytes, row);
  // Escapes in the names of its members can make a body longer than its row.
  if (status.ok() && std::ssize(row.body) > max_bytes + kRowMarginBytes / 2) {
    status = TooLong(std::ssize(std::exchange(row.body, {})), max_bytes);
  }
  if (!status.ok()) row.error = ToHttpError(status);
  row.digest =
      StableHash().Add(fmt::format("{} {} ", row.number, text.digest)).Add(row.custom_id).value();
  // This must follow the digest: in stored output, a broken row's digest covers its default id.
  if (row.error && text.format == InputFormat::kJson && !JsonValue::Parse(text.text).ok()) {
    ReadCustomId(FindCustomId(text.text), row).IgnoreError();
  }
  return row;
}

}  // namespace cistern
