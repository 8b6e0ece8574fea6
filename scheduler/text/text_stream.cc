#include "scheduler/text/text_stream.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "scheduler/text/tokenizer/added_tokens.h"

namespace cistern {
namespace {

// A skipped token's code is 0xFF and then its id, two bits to a byte. UTF-8 uses no byte from 0xF8.
constexpr uint8_t kFirstCodeByte = 0xF8;

std::string CodeOf(TokenId token) {
  std::string code = "\xFF";
  for (int shift = 0; shift < 24; shift += 2) {
    code += static_cast<char>(kFirstCodeByte + ((token >> shift) & 3));
  }
  return code;
}

bool IsText(char byte) { return static_cast<uint8_t>(byte) < kFirstCodeByte; }

size_t CountText(std::string_view bytes) { return std::ranges::count_if(bytes, IsText); }

// Appends the text in `bytes`, up to `most` bytes of it. Returns how many that was.
size_t AppendText(std::string_view bytes, size_t most, std::string& out) {
  size_t count = 0;
  for (size_t i = 0; i < bytes.size() && count < most; ++i) {
    if (!IsText(bytes[i])) continue;
    out += bytes[i];
    ++count;
  }
  return count;
}

// The stop string, with each special token that it spells replaced by its code.
std::string Coded(const Tokenizer& tokenizer, std::string_view stop) {
  const tokenizer::TokenFinder& finder = tokenizer.special_token_finder();
  std::string coded;
  size_t done = 0;
  while (const auto match = finder.Find(stop, done)) {
    coded.append(stop.substr(done, match->range.begin - done)).append(CodeOf(match->token->id));
    done = match->range.end;
  }
  return coded.append(stop.substr(done));
}

}  // namespace

TextRules::TextRules(const Tokenizer& tokenizer, TextOptions options)
    : tokenizer_(&tokenizer), options_(std::move(options)) {
  coded_stops_.reserve(options_.stop.size());  // So that views of them stay valid.
  for (const std::string& stop : options_.stop) {
    if (stop.empty() || !IsValidUtf8(stop)) continue;
    stops_.push_back({StopString(stop), stop});
    if (!options_.skip_special_tokens) continue;
    if (std::string coded = Coded(tokenizer, stop); coded != stop) {
      stops_.push_back({StopString(coded_stops_.emplace_back(std::move(coded))), stop, true});
    }
  }
  stops_.shrink_to_fit();
  std::ranges::sort(stops_, std::greater(), [](const Stop& stop) { return stop.text.size(); });
}

int64_t TextRules::memory_bytes() const {
  int64_t bytes = sizeof(*this);
  for (const auto* strings : {&options_.stop, &coded_stops_}) {
    bytes += strings->capacity() * sizeof(std::string);
    for (const std::string& text : *strings) bytes += text.capacity();
  }
  for (const Stop& stop : stops_) {
    bytes += sizeof(Stop) - sizeof(StopString) + stop.search.memory_bytes();
  }
  return bytes;
}

int64_t TextRules::stream_bytes() const { return sizeof(TextStream) + stops_.size() * sizeof(int); }

TextStream::TextStream(const TextRules& rules) : rules_(&rules), matched_(rules.stops_.size()) {}

bool TextStream::Append(TokenId token, std::string& out) {
  if (match_ != nullptr) return true;
  CountToken();
  const Tokenizer& tokenizer = *rules_->tokenizer_;
  if (rules_->options_.skip_special_tokens && tokenizer.IsSpecial(token)) {
    AppendSkippedToken(token, out);
    return match_ != nullptr;
  }
  std::string text;
  utf8_.Append(tokenizer.TokenBytes(token), text);
  AppendCharacters(text, out);
  return match_ != nullptr;
}

void TextStream::AppendStopToken(TokenId token, std::string& out) {
  if (rules_->options_.include_stop) Append(token, out);
}

void TextStream::AppendSkippedToken(TokenId token, std::string& out) {
  if (rules_->coded_stops_.empty()) return;
  Search(CodeOf(token), /*is_code=*/true);
  Release("", out);
}

void TextStream::Flush(std::string& out) {
  if (match_ != nullptr) return;
  std::string text;
  utf8_.Flush(text);
  AppendCharacters(text, out);
  AppendText(std::exchange(held_, {}), std::string_view::npos, out);
  std::ranges::fill(matched_, 0);
}

std::optional<std::string_view> TextStream::stop_string() const {
  if (match_ == nullptr) return std::nullopt;
  return match_->text;
}

void TextStream::AppendCharacters(std::string_view text, std::string& out) {
  Release(text.substr(0, Search(text, /*is_code=*/false)), out);
}

void TextStream::Release(std::string_view text, std::string& out) {
  if (rules_->options_.include_stop || matched_.empty()) {
    out += text;
    return;
  }

  // What must not be sent: the match, or else the longest partial match.
  std::string_view withheld;
  size_t num_withheld = 0;
  for (size_t i = 0; i < matched_.size(); ++i) {
    const TextRules::Stop& stop = rules_->stops_[i];
    if (match_ != nullptr && match_ != &stop) continue;
    const std::string_view start = stop.search.text().substr(0, matched_[i]);
    const size_t size = stop.coded ? CountText(start) : start.size();
    if (size <= num_withheld) continue;
    withheld = start;
    num_withheld = size;
  }

  size_t released = CountText(held_) + text.size() - num_withheld;
  released -= AppendText(held_, released, out);
  out += text.substr(0, released);
  held_ = match_ != nullptr ? std::string_view() : withheld;
}

size_t TextStream::Search(std::string_view text, bool is_code) {
  const bool may_stop = num_tokens_ > rules_->options_.min_tokens;
  for (size_t position = 0; position < text.size(); ++position) {
    for (size_t i = 0; i < matched_.size(); ++i) {
      if (is_code && !rules_->stops_[i].coded) continue;
      const StopString& stop = rules_->stops_[i].search;
      matched_[i] = stop.Advance(matched_[i], text[position]);
      if (matched_[i] < stop.size()) continue;
      if (may_stop) {
        match_ = &rules_->stops_[i];
        return position + 1;
      }
      matched_[i] = stop.Resume();
    }
  }
  return text.size();
}

}  // namespace cistern
