#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>

#include "scheduler/text/reply/matchers.h"

namespace cistern {

// Appends text to the inside of a JSON string. It need not be whole characters.
void AppendEscaped(std::string_view text, std::string& out);

// Copies one value as it arrives, so that the copy is always the start of valid JSON. It mends what
// models write in its place: Python's True, False, None and 'quotes', and a string's raw line ends
// and stray backslashes.
class JsonCopier {
 public:
  static constexpr int kMaxDepth = 256;

  JsonCopier() = default;

  // For Gemma's style, in which keys are bare and a string is raw text between two of `quote`.
  explicit JsonCopier(std::string_view quote) : quote_(quote), end_of_raw_string_(quote, 0) {}

  // Returns false, and does nothing, if the byte cannot continue the value.
  bool Feed(char byte, std::string& out);

  // At the end of the input: appends what is held.
  void Flush(std::string& out);

  // Whether the bytes so far are a whole value.
  bool is_whole() const { return depth_ == 0 && (state_ == State::kAfterValue || NumberMayEnd()); }

 private:
  enum class State : uint8_t {
    kValue,
    kFirstItem,  // A value, or the end of an empty array.
    kKey,
    kFirstKey,  // A key, or the end of an empty object.
    kColon,
    kAfterValue,
    kWord,  // In true, false, null or the quote that opens a raw string.
    kString,
    kEscape,
    kHexDigits,
    kBareKey,
    kRawString,
    // In a number, just after the part that each names.
    kMinus,
    kZero,
    kDigit,
    kPoint,
    kFractionDigit,
    kExponent,
    kExponentSign,
    kExponentDigit,
  };

  bool FeedBetweenValues(char byte, std::string& out);
  bool BeginValue(char byte, std::string& out);
  bool BeginKey(char byte, std::string& out);
  bool BeginString(char byte, bool is_key, std::string& out);
  bool FeedWord(char byte, std::string& out);
  bool FeedString(char byte, std::string& out);
  bool FeedNumber(char byte, std::string& out);
  bool NumberMayEnd() const;
  void EndString(std::string& out);

  // Takes the byte as it is.
  bool Copy(char byte, State next, std::string& out);

  std::string_view quote_;
  MarkerFinder end_of_raw_string_;
  State state_ = State::kValue;
  int depth_ = 0;
  std::bitset<kMaxDepth> is_object_;  // For each open container.

  std::string_view word_;       // What is left to read of the word.
  std::string_view word_copy_;  // What is left to write. Empty for a quote.
  bool is_key_ = false;
  char end_of_string_ = '"';
  int num_hex_digits_ = 0;
};

}  // namespace cistern
