#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/utf8.h"
#include "scheduler/text/stop_string.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

struct TextOptions {
  std::vector<std::string> stop;  // One that is empty, or is not valid UTF-8, never matches.
  bool include_stop = false;
  bool skip_special_tokens = true;

  // A stop string that is completed by one of the first `min_tokens` tokens is ordinary text.
  int min_tokens = 0;
};

// How one request's tokens become text. Immutable, and shared by the request's choices. The
// tokenizer must outlive it.
class TextRules {
 public:
  TextRules(const Tokenizer& tokenizer, TextOptions options);
  TextRules(TextRules&&) = default;
  TextRules& operator=(TextRules&&) = default;

  bool has_stop_strings() const { return !stops_.empty(); }
  const TextOptions& options() const { return options_; }
  const Tokenizer& tokenizer() const { return *tokenizer_; }

  int64_t memory_bytes() const;
  int64_t stream_bytes() const;  // The most that one TextStream holds.

 private:
  friend class TextStream;

  // A stop string that spells a special token is searched for twice when such tokens are skipped:
  // as it is, and "coded", with bytes that no text has in the place of each such token.
  struct Stop {
    StopString search;
    std::string_view text;  // As the request gave it.
    bool coded = false;
  };

  const Tokenizer* tokenizer_;
  TextOptions options_;
  std::vector<std::string> coded_stops_;
  std::vector<Stop> stops_;  // Views into `options_` and `coded_stops_`, longest first.
};

// Turns one choice's tokens into text as they come. Each part that it appends is valid UTF-8.
// Together the parts are what the tokens add to Tokenizer::Decode of a prompt, a leading space
// included. The text is cut at the first stop string to be completed (the longest, if several end
// together). A special token that is skipped can match only a stop string that spells all of it.
//
// Not thread-safe. The rules must outlive it, and must not be moved.
class TextStream {
 public:
  explicit TextStream(const TextRules& rules);

  // Appends the text that is now certain. Returns true once a stop string has matched; later
  // tokens are ignored.
  bool Append(TokenId token, std::string& out);

  // For the token that ended the choice, whose text is left out unless `include_stop` is set.
  void AppendStopToken(TokenId token, std::string& out);

  // In place of Append, for a caller that decodes the tokens itself and passes on only some of
  // their text. It calls CountToken for each token, and then either of the others.
  void CountToken() { ++num_tokens_; }
  void AppendCharacters(std::string_view text, std::string& out);  // Not after a match.
  void AppendSkippedToken(TokenId token, std::string& out);        // Nor this.

  // Ends the text: releases what might have become a stop string, and a cut character as U+FFFD.
  // Appends nothing after a match, or if it is called again.
  void Flush(std::string& out);

  // The stop string that matched. A view into the rules.
  std::optional<std::string_view> stop_string() const;

 private:
  // Appends `held_` and then `text`, except what a stop string has matched or may yet match.
  void Release(std::string_view text, std::string& out);

  // Advances the searches, and returns how many bytes they took: up to the end of a match, or all.
  // A skipped token's code advances only the coded searches.
  size_t Search(std::string_view text, bool is_code);

  const TextRules* rules_;
  Utf8Stream utf8_;
  std::vector<int> matched_;  // The state of the search for each stop string.
  std::string_view held_;     // Withheld text: the start of a stop string, which may be coded.
  const TextRules::Stop* match_ = nullptr;
  int num_tokens_ = 0;
};

}  // namespace cistern
