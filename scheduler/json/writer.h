#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "common/ids.h"
#include "scheduler/json/reply_coroutine.h"

namespace cistern {

// A reply is sent in pieces of about this size.
inline constexpr size_t kPieceBytes = 4096;

// Writes compact JSON, and puts in the commas. The caller keeps brackets balanced, and calls Take
// whenever full() is true. Strings must be valid UTF-8. Every line separator in them is
// escaped, Unicode's too, so that no line splitter can cut an event or a row in two.
class JsonWriter {
 public:
  JsonWriter& BeginObject() { return Open('{'); }
  JsonWriter& EndObject() { return Close('}'); }
  JsonWriter& BeginArray() { return Open('['); }
  JsonWriter& EndArray() { return Close(']'); }
  JsonWriter& Key(std::string_view key);

  JsonWriter& Null() { return Literal("null"); }
  JsonWriter& Bool(bool value) { return Literal(value ? "true" : "false"); }
  JsonWriter& Int(int64_t number);
  JsonWriter& Number(double number);  // Reads back as the same double. Null if it is not finite.
  JsonWriter& String(std::string_view text) { return BeginString().AddToString(text).EndString(); }

  // A string in parts, each of whole characters.
  JsonWriter& BeginString() { return Open('"'); }
  JsonWriter& AddToString(std::string_view text);
  JsonWriter& EndString() { return Close('"'); }

  // Text between values, such as an event's framing. No comma goes before or after it.
  JsonWriter& Raw(std::string_view text);

  bool full() const { return text_.size() >= kPieceBytes; }

  // What has been written since the last call.
  std::string Take() { return std::exchange(text_, {}); }

 private:
  JsonWriter& Open(char opener);
  JsonWriter& Close(char closer);
  JsonWriter& Literal(std::string_view text);

  std::string text_;
  bool needs_comma_ = false;
};

// These write a value of any length, and yield whenever the writer is full.
ReplyCoroutine AddToLongString(JsonWriter& json, std::string_view text);
ReplyCoroutine WriteLongString(JsonWriter& json, std::string_view text);
ReplyCoroutine WriteTokenIds(JsonWriter& json, std::span<const TokenId> tokens);

}  // namespace cistern
