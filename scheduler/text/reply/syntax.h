// The ways in which models write tool calls and reasoning, as data. The parser and the grammar of
// a reply are both made from these, so a new format is a new row in syntax.cc.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "scheduler/text/chat/tool_prompt.h"

namespace cistern {

// Fixed text, in one or two spellings. The grammar allows just those, and the parser also ignores
// white space. A '#' stands for a letter or a digit.
using Phrase = std::array<std::string_view, 2>;

enum class ArgumentStyle : uint8_t {
  kJson,
  kXml,    // <parameter=city>\nOslo\n</parameter>\n, and then kEndOfXmlArguments.
  kGemma,  // {city:QUOTEOsloQUOTE}: JSON with bare keys and raw strings.
};

inline constexpr std::string_view kEndOfXmlArguments = "</function>";

// Calls are written in one of two ways, as `next` is empty or not:
//
//   open head NAME middle ARGUMENTS close    open head NAME middle ARGUMENTS close
//   open head NAME middle ARGUMENTS next NAME middle ARGUMENTS close
struct CallSyntax {
  std::array<std::string_view, 2> names;  // Values of --tool-call-parser.

  // What shows that a template uses it: part of the prompt for a chat in which the tool "probe" is
  // called, without white space.
  std::string_view sign;
  ToolPrompt prompt = ToolPrompt::kTemplate;

  std::string_view open;
  Phrase head;
  Phrase middle;
  Phrase next;
  Phrase close;

  ArgumentStyle style = ArgumentStyle::kJson;
  std::string_view quote;  // For kGemma.

  // A call may leave out `open`. It is then told from text by being all of the reply, so a reply
  // has only one.
  bool may_be_bare = false;

  std::string_view stop_token;  // May end a reply that has calls, in place of the usual one.
  bool has_short_ids = false;   // The template takes only ids of nine letters and digits.
};

struct ReasoningSyntax {
  std::array<std::string_view, 3> names;  // Values of --reasoning-parser.
  std::string_view open;
  std::string_view close;
  std::string_view gap;  // What templates write between `close` and the answer.
};

// The first is Hermes's.
std::span<const CallSyntax> CallSyntaxes();

std::span<const ReasoningSyntax> ReasoningSyntaxes();

}  // namespace cistern
