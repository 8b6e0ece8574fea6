#include "scheduler/text/reply/structure.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <limits>

#include "scheduler/json/writer.h"

namespace cistern::structure {
namespace {

Format Make(const char* type, const char* key, const std::string& value) {
  return absl::StrCat(R"({"type":")", type, R"(",")", key, R"(":)", value, "}");
}

Format MakeWithList(const char* type, const std::vector<Format>& elements) {
  if (elements.size() == 1) return elements.front();
  return Make(type, "elements", absl::StrCat("[", absl::StrJoin(elements, ","), "]"));
}

}  // namespace

std::string Quoted(std::string_view text) { return JsonWriter().String(text).Take(); }

Format Text(std::string_view text) { return Make("const_string", "value", Quoted(text)); }

Format Token(TokenId token) { return Make("token", "token", std::to_string(token)); }

Format AnyTokenBut(std::span<const TokenId> tokens) {
  return Make("exclude_token", "exclude_tokens",
              absl::StrCat("[", absl::StrJoin(tokens, ","), "]"));
}

Format Regex(std::string_view pattern) { return Make("regex", "pattern", Quoted(pattern)); }

Format Piece(size_t index) { return Make("piece", "index", std::to_string(index)); }

Format AnyText(std::span<const std::string_view> excluded, std::optional<int64_t> max_tokens) {
  JsonWriter json;
  json.BeginObject().Key("type").String("any_text").Key("excludes").BeginArray();
  for (const std::string_view text : excluded) json.String(text);
  json.EndArray();
  // XGrammar adds it to a position, in 32 bits.
  constexpr int64_t kMostTokens = std::numeric_limits<int32_t>::max() / 2;
  if (max_tokens) json.Key("max_tokens").Int(std::min(*max_tokens, kMostTokens));
  return json.EndObject().Take();
}

Format Sequence(std::vector<Format> parts) {
  std::erase(parts, Format());
  return parts.empty() ? Format() : MakeWithList("sequence", parts);
}

Format OneOf(const std::vector<Format>& choices) { return MakeWithList("or", choices); }

Format Optional(const Format& content) { return Make("optional", "content", content); }

Format ZeroOrMore(const Format& content) { return Make("star", "content", content); }

Format OneOrMore(const Format& content) { return Make("plus", "content", content); }

}  // namespace cistern::structure
