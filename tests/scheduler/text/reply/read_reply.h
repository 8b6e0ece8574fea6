#pragma once

#include <optional>
#include <ostream>
#include <span>
#include <string_view>

#include "scheduler/text/reply/reply_parser.h"

namespace cistern {

struct ReplyRead {
  ReplyParts parts;
  bool has_whole_calls = false;
  std::optional<std::string> stop_string;

  friend bool operator==(const ReplyRead&, const ReplyRead&) = default;
};

inline void PrintTo(const ReplyPart& part, std::ostream* out) {
  *out << static_cast<int>(part.kind) << ":`" << part.text << '`';
}

inline ReplyRead ReadReply(const ReplyRules& rules, const TextRules& text_rules,
                           std::span<const TokenId> tokens) {
  ReplyParser parser(rules, text_rules);
  ReplyRead read;
  for (const TokenId token : tokens) parser.Append(token, read.parts);
  parser.Flush(read.parts);
  read.has_whole_calls = parser.has_whole_calls();
  read.stop_string = parser.stop_string();
  return read;
}

}  // namespace cistern
