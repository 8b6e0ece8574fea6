// The reader agrees with nlohmann's parser, the writer's strings read back, every route's
// parser takes any JSON, and no chat forges a turn.
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/dialects/anthropic/request.h"
#include "scheduler/dialects/http_error.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "scheduler/dialects/openai/completion.h"
#include "scheduler/dialects/responses/request.h"
#include "scheduler/dialects/sglang/generate.h"
#include "scheduler/dialects/tokenizer_request.h"
#include "scheduler/json/writer.h"
#include "tests/fuzz/chat_check.h"
#include "tests/scheduler/json/json_tree.h"

namespace cistern {
namespace {

using Json = nlohmann::json;

// A refusal is the client's fault, and can be written as JSON.
void CheckOutcome(const absl::Status& status) {
  if (status.ok()) return;
  const HttpError error = ToHttpError(status);
  CISTERN_CHECK(error.status >= 400 && error.status < 500 && IsValidUtf8(error.param));
}

void CompareWithNlohmann(std::string_view text, const absl::StatusOr<JsonValue>& value) {
  // It stops at a NUL, skips a byte order mark, and has no limit on depth.
  if (text.find('\0') != std::string_view::npos || text.starts_with("\xEF\xBB\xBF") ||
      MessageOf(value.status()).find("nested more than") != std::string_view::npos) {
    CISTERN_CHECK(!value.ok());
    return;
  }
  try {
    const Json tree = Json::parse(text);
    CISTERN_CHECK(value.ok() && ToTree(*value) == tree);
    if (const auto ids = value->AsIds()) CISTERN_CHECK(Json(*ids) == tree);
  } catch (const Json::parse_error&) {
    CISTERN_CHECK(!value.ok());
  } catch (const Json::out_of_range&) {
    return;  // A number too large for a double, which we leave to the validator.
  }
}

void Fuzz(std::string_view bytes) {
  const std::string text = ToValidUtf8(bytes);
  const std::string written = JsonWriter().String(text).Take();
  CISTERN_CHECK(JsonValue::Parse(written).value().AsString() == text);

  const absl::StatusOr<JsonValue> body = JsonValue::Parse(bytes);
  CompareWithNlohmann(bytes, body);
  CheckOutcome(body.status());
  if (!body.ok()) return;
  for (const bool ignore_unknown : {false, true}) {
    CheckOutcome(openai::ParseCompletion(*body, "m", ignore_unknown).status());
    CheckOutcome(openai::ParseChatCompletion(*body, "m", ignore_unknown).status());
    CheckOutcome(responses::ParseCreate(*body, "m", ignore_unknown).status());
    CheckOutcome(anthropic::ParseMessages(*body, "m", ignore_unknown).status());
    CheckOutcome(sglang::ParseGenerate(*body, "m", ignore_unknown).status());
    CheckOutcome(ParseTokenize(*body, "m", ignore_unknown).status());
    CheckOutcome(ParseDetokenize(*body, "m", ignore_unknown).status());
  }
  for (const Dialect& dialect :
       {openai::kChatCompletion, responses::kCreate, anthropic::kMessages}) {
    const auto request = dialect.parse(*body, "m", /*ignore_unknown=*/true);
    if (request.ok()) CheckChat(std::get<Chat>(request->draft.prompts.front()));
  }
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
