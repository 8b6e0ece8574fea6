#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cistern {

struct ReplyPart {
  enum class Kind : uint8_t {
    kReasoning,
    kAnswer,
    kCall,       // A call begins. The text is all of its tool's name.
    kArguments,  // Of the latest call, as JSON.
  };

  Kind kind = Kind::kAnswer;
  std::string text;  // Not empty.

  friend bool operator==(const ReplyPart&, const ReplyPart&) = default;
};

using ReplyParts = std::vector<ReplyPart>;

// Joins the text to the last part, if it continues that.
inline void AddPart(ReplyPart::Kind kind, std::string_view text, ReplyParts& parts) {
  if (text.empty()) return;
  if (parts.empty() || parts.back().kind != kind || kind == ReplyPart::Kind::kCall) {
    parts.push_back({kind});
  }
  parts.back().text += text;
}

}  // namespace cistern
