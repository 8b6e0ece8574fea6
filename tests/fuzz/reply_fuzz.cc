// Whatever a model writes, the parts of its reply are valid UTF-8, do not depend on its tokens, and
// have arguments that are JSON or the start of it. The first byte chooses the rules.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "common/check.h"
#include "common/utf8.h"
#include "tests/scheduler/text/reply/read_reply.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"

namespace cistern {
namespace {

using Kind = ReplyPart::Kind;

// None has a letter such as é, which a byte-level decoder takes for one byte even in an added
// token.
const Tokenizer& Markers() {
  static const auto tokenizer = TokenizerRecipe{.added_tokens = R"([{"content": "<tool_call>"},
      {"content": "</think>\n\na"}, {"content": "}}\n<"}, {"content": "\": {\""},
      {"content": "a\n</param"}, {"content": "€<"}])"}
                                    .Build();
  return *tokenizer;
}

ReplyRules RulesOf(uint8_t choice, std::string_view text) {
  ReplyRules rules;
  rules.calls = &CallSyntaxes()[(choice & 15) % CallSyntaxes().size()];
  rules.thinking = static_cast<Thinking>((choice >> 4) & 3);
  rules.reasoning = &ReasoningSyntaxes()[(choice & 15) % ReasoningSyntaxes().size()];
  rules.is_constrained = (choice & 128) != 0;
  rules.tool_names = {"f", "f2"};
  rules.parameter_types.Add("f", R"({"properties": {"s": {"type": "string"},
      "i": {"type": ["integer", "string"]}, "l": {"type": "array"}}})");
  rules.parameter_types.Add("f2", text);
  rules.parameter_types.Seal();
  return rules;
}

// nlohmann refuses two things that JSON's grammar allows: half a surrogate pair, and a huge number.
void CheckArguments(const std::string& text, bool is_whole) {
  CISTERN_CHECK(text.starts_with('{'));
  try {
    CISTERN_CHECK(nlohmann::json::parse(text).is_object());
  } catch (const nlohmann::json::parse_error& error) {
    const bool is_surrogate = std::string_view(error.what()).find("surrogate") != std::string::npos;
    CISTERN_CHECK(is_surrogate || (!is_whole && error.byte > text.size()));
  } catch (const nlohmann::json::out_of_range&) {
    return;
  }
}

void Fuzz(uint8_t choice, std::string_view bytes) {
  const std::string text = ToValidUtf8(bytes);
  const ReplyRules rules = RulesOf(choice, text);
  const TextRules text_rules(Markers(), {.stop = {"E\nD"}});
  std::vector<TokenId> tokens;
  for (const uint8_t byte : bytes) tokens.push_back(byte);
  const ReplyRead read = ReadReply(rules, text_rules, tokens);
  CISTERN_CHECK(read.parts == ReadReply(rules, text_rules, Markers().Encode(text).value()).parts);

  Kind last = Kind::kReasoning;
  for (const ReplyPart& part : read.parts) {
    CISTERN_CHECK(!part.text.empty() && IsValidUtf8(part.text));
    CISTERN_CHECK((part.kind == Kind::kArguments) == (last == Kind::kCall));
    CISTERN_CHECK(part.kind != Kind::kReasoning || last == Kind::kReasoning);
    if (part.kind == Kind::kArguments) CheckArguments(part.text, read.has_whole_calls);
    last = part.kind;
  }
  const bool is_all_answer = rules.thinking == Thinking::kOver && !read.stop_string &&
                             std::ranges::count(read.parts, Kind::kCall, &ReplyPart::kind) == 0;
  if (is_all_answer && !text.empty())
    CISTERN_CHECK(read.parts == ReplyParts({{Kind::kAnswer, text}}));
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size > 0) cistern::Fuzz(data[0], {reinterpret_cast<const char*>(data) + 1, size - 1});
  return 0;
}
