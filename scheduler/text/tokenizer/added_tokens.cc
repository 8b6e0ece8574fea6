#include "scheduler/text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "common/utf8.h"
#include "scheduler/text/tokenizer/unicode.h"

namespace cistern::tokenizer {
namespace {

bool TouchesWord(std::string_view text, ByteRange range) {
  std::string_view before = text.substr(0, range.begin);
  std::string_view after = text.substr(range.end);
  return (!before.empty() && IsWordCharacter(PopLastCharacter(before))) ||
         (!after.empty() && IsWordCharacter(PopFirstCharacter(after)));
}

// Applies AddedToken::between_spaces. Passes the parts of a text on to the visitors, except that a
// token that lacks its spaces becomes plain text. As in transformers, it is joined to the text on
// the side where the space is missing, and the text is still split on its other side.
class BetweenSpacesFilter {
 public:
  BetweenSpacesFilter(absl::FunctionRef<absl::Status(std::string_view)> visit_text,
                      absl::FunctionRef<absl::Status(TokenId)> visit_token)
      : visit_text_(visit_text), visit_token_(visit_token) {}

  absl::Status Text(std::string_view text) {
    if (!std::exchange(joins_next_, false)) RETURN_IF_ERROR(Flush());
    ExtendPending(text);
    return absl::OkStatus();
  }

  // `match` is where the token is in the text, and `after` is all that follows.
  absl::Status Token(const AddedToken& token, std::string_view match, std::string_view after) {
    if (token.between_spaces && joins_next_) return Text(match);
    joins_next_ = false;
    if (token.between_spaces && (pending_.empty() ? after_token_ : !pending_.ends_with(' '))) {
      ExtendPending(match);
      return Flush();
    }
    RETURN_IF_ERROR(Flush());
    if (token.between_spaces && !after.empty() && !after.starts_with(' ')) {
      ExtendPending(match);
      joins_next_ = true;
      return absl::OkStatus();
    }
    after_token_ = true;
    return visit_token_(token.id);
  }

  absl::Status Flush() {
    after_token_ = false;
    return pending_.empty() ? absl::OkStatus() : visit_text_(std::exchange(pending_, {}));
  }

 private:
  void ExtendPending(std::string_view text) {
    pending_ = pending_.empty() ? text : std::string_view(pending_.begin(), text.end());
  }

  absl::FunctionRef<absl::Status(std::string_view)> visit_text_;
  absl::FunctionRef<absl::Status(TokenId)> visit_token_;
  std::string_view pending_;
  bool joins_next_ = false;
  bool after_token_ = false;
};

}  // namespace

bool Overlaps(std::span<const ByteRange> ranges, ByteRange range) {
  auto other = std::ranges::upper_bound(ranges, range.begin, {}, &ByteRange::end);
  while (other != ranges.end() && other->begin == other->end && other->end < range.end) ++other;
  return other != ranges.end() && other->begin < range.end;
}

absl::StatusOr<AddedToken> AddedToken::Read(const Setting& setting) {
  AddedToken token;
  ASSIGN_OR_RETURN(token.content, setting["content"].AsString());
  ASSIGN_OR_RETURN(token.special, setting["special"].AsBool(false));
  ASSIGN_OR_RETURN(token.normalized, setting["normalized"].AsBool(!token.special));
  ASSIGN_OR_RETURN(token.single_word, setting["single_word"].AsBool(false));
  ASSIGN_OR_RETURN(token.lstrip, setting["lstrip"].AsBool(false));
  ASSIGN_OR_RETURN(token.rstrip, setting["rstrip"].AsBool(false));
  return token;
}

TokenFinder::TokenFinder(std::vector<Entry> entries) : entries_(std::move(entries)) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.text.empty(); });
  std::ranges::sort(entries_, {},
                    [](const Entry& entry) { return std::pair(entry.text, entry.token->id); });
  for (const Entry& entry : entries_) first_bytes_.set(static_cast<uint8_t>(entry.text[0]));
}

const TokenFinder::Entry* TokenFinder::LongestPrefixOf(std::string_view text) const {
  const Entry* longest = nullptr;
  std::span<const Entry> candidates = entries_;  // Those that start with the first `size` bytes.
  for (size_t size = 0; size < text.size() && !candidates.empty(); ++size) {
    const auto next_byte = [size](const Entry& entry) {
      return size < entry.text.size() ? static_cast<uint8_t>(entry.text[size]) : -1;
    };
    const int byte = static_cast<uint8_t>(text[size]);
    const auto narrowed = std::ranges::equal_range(candidates, byte, {}, next_byte);
    candidates = {narrowed.begin(), narrowed.end()};
    if (!candidates.empty() && candidates[0].text.size() == size + 1) longest = candidates.data();
  }
  return longest;
}

std::optional<TokenFinder::Match> TokenFinder::Find(std::string_view text, size_t from) const {
  if (empty()) return std::nullopt;
  for (size_t begin = from; begin < text.size(); ++begin) {
    if (!first_bytes_[static_cast<uint8_t>(text[begin])]) continue;
    if (const Entry* entry = LongestPrefixOf(text.substr(begin))) {
      return Match{{begin, begin + entry->text.size()}, entry->token, entry->guarded};
    }
  }
  return std::nullopt;
}

absl::Status TokenFinder::Partition(std::string_view text, std::span<const ByteRange> literal,
                                    absl::FunctionRef<absl::Status(std::string_view)> visit_text,
                                    absl::FunctionRef<absl::Status(TokenId)> visit_token) const {
  BetweenSpacesFilter parts(visit_text, visit_token);
  size_t visited = 0;
  size_t end_of_space = 0;  // Kept, so that a run of white space is scanned only once.
  for (auto match = Find(text, 0); match; match = Find(text, match->range.end)) {
    const auto [range, token, guarded] = *match;
    if (guarded && Overlaps(literal, range)) continue;
    if (token->single_word && TouchesWord(text, range)) continue;

    std::string_view before = text.substr(visited, std::max(range.begin, visited) - visited);
    if (token->lstrip) before = TrimTrailingWhitespace(before);
    if (!before.empty()) RETURN_IF_ERROR(parts.Text(before));
    RETURN_IF_ERROR(parts.Token(*token, text.substr(range.begin, range.end - range.begin),
                                text.substr(range.end)));

    if (token->rstrip && range.end > end_of_space) {
      end_of_space = text.size() - TrimLeadingWhitespace(text.substr(range.end)).size();
    }
    visited = token->rstrip ? end_of_space : range.end;
  }
  if (visited < text.size()) RETURN_IF_ERROR(parts.Text(text.substr(visited)));
  return parts.Flush();
}

absl::StatusOr<AddedTokens> AddedTokens::Read(const Setting& list, const Vocabulary& vocabulary,
                                              const Normalizer& normalizer,
                                              const Decoder& decoder) {
  AddedTokens result;
  if (list.is_null()) return result;
  ASSIGN_OR_RETURN(const std::vector<Setting> settings, list.AsList());
  result.tokens_.reserve(settings.size());
  for (const Setting& setting : settings) {
    ASSIGN_OR_RETURN(AddedToken token, AddedToken::Read(setting));
    RETURN_IF_ERROR(
        WithContext(result.Add(std::move(token), vocabulary, normalizer, decoder), setting.path()));
  }
  return result;
}

TokenId AddedTokens::IdFor(const std::string& content, const Vocabulary& vocabulary) const {
  if (const AddedToken* earlier = FindContent(content)) return earlier->id;
  return vocabulary.FindSpelling(content).value_or(vocabulary.num_tokens() + num_new_ids_);
}

absl::Status AddedTokens::Add(AddedToken token, const Vocabulary& vocabulary,
                              const Normalizer& normalizer, const Decoder& decoder) {
  if (token.content.empty()) return absl::OkStatus();
  token.normalized_content = token.content;
  if (token.normalized) {
    std::string storage;
    const absl::StatusOr<std::string_view> normalized = normalizer.Apply(token.content, storage);
    if (!normalized.ok()) return Invalid("{}", MessageOf(normalized.status()));
    token.normalized_content = *normalized;
  }
  token.bytes = decoder.BytesOf(token.normalized_content);
  token.id = IdFor(token.content, vocabulary);

  const auto [entry, is_new] = index_of_content_.try_emplace(token.content, tokens_.size());
  if (is_new) {
    if (!vocabulary.FindSpelling(token.content)) ++num_new_ids_;
    index_of_id_[token.id] = entry->second;
    tokens_.push_back(std::move(token));
  } else {
    AddedToken& earlier = tokens_[entry->second];
    token.special = token.special || earlier.special;
    earlier = std::move(token);
  }
  return absl::OkStatus();
}

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  for (int index = 0; index < std::ssize(tokens_); ++index) {
    index_of_id_[tokens_[index].id] = index;
    index_of_content_[tokens_[index].content] = index;
  }
}

const AddedToken* AddedTokens::FindId(TokenId id) const {
  const auto found = index_of_id_.find(id);
  return found == index_of_id_.end() ? nullptr : &tokens_[found->second];
}

const AddedToken* AddedTokens::FindContent(std::string_view content) const {
  const auto found = index_of_content_.find(std::string(content));
  return found == index_of_content_.end() ? nullptr : &tokens_[found->second];
}

TokenFinder AddedTokens::FinderFor(std::string AddedToken::* form,
                                   absl::FunctionRef<bool(const AddedToken&)> test,
                                   const std::set<TokenId>& also_guarded) const {
  std::vector<TokenFinder::Entry> entries;
  for (const AddedToken& token : tokens_) {
    if (!test(token)) continue;
    entries.push_back({token.*form, &token, token.special || also_guarded.contains(token.id)});
  }
  return TokenFinder(std::move(entries));
}

int64_t AddedTokens::memory_bytes() const {
  constexpr int64_t kIndexBytesPerToken = 320;  // Covers both maps here, and the finders.
  int64_t bytes = tokens_.capacity() * (sizeof(AddedToken) + kIndexBytesPerToken);
  for (const AddedToken& token : tokens_) {
    bytes += 2 * token.content.size() + token.normalized_content.size() + token.bytes.size();
  }
  return bytes;
}

}  // namespace cistern::tokenizer
