#include "scheduler/text/tokenizer/bpe.h"

#include <algorithm>
#include <limits>
#include <string>

#include "common/utf8.h"
#include "scheduler/text/tokenizer/byte_alphabet.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern::tokenizer {
namespace {

constexpr uint32_t kNoMerge = std::numeric_limits<uint32_t>::max();

// A tournament tree that finds the position in a word with the lowest merge rank. Unlike a heap it
// holds no stale entries, so its size is fixed.
class TournamentTree {
 public:
  template <typename RankAt>
  TournamentTree(int size, RankAt rank_at) : size_(size), ranks_(size), winners_(size) {
    for (int position = 0; position < size; ++position) ranks_[position] = rank_at(position);
    for (int node = size - 1; node > 0; --node) UpdateWinner(node);
  }

  // The position with the lowest rank, the leftmost among equals.
  int best() const { return WinnerOf(1); }
  uint32_t rank(int position) const { return ranks_[position]; }

  void Set(int position, uint32_t rank) {
    if (std::exchange(ranks_[position], rank) == rank) return;
    for (int node = (size_ + position) / 2; node > 0; node /= 2) UpdateWinner(node);
  }

 private:
  // Node k has children 2k and 2k + 1. Nodes from `size_` on are the positions themselves.
  int WinnerOf(int node) const { return node >= size_ ? node - size_ : winners_[node]; }

  uint64_t KeyOf(int position) const { return uint64_t{ranks_[position]} << 32 | position; }

  void UpdateWinner(int node) {
    const uint64_t key = std::min(KeyOf(WinnerOf(2 * node)), KeyOf(WinnerOf(2 * node + 1)));
    winners_[node] = static_cast<int32_t>(key);
  }

  int size_;
  absl::InlinedVector<uint32_t, 32> ranks_;
  absl::InlinedVector<int32_t, 32> winners_;
};

absl::Status RefuseOtherModels(const Setting& model) {
  // Old files give no type.
  if (const Setting type = model["type"];
      !type.is_null() && type.AsString().value_or("") != "BPE") {
    return type.Unsupported();
  }
  for (const char* key :
       {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "max_input_chars_per_word"}) {
    if (!model[key].is_empty()) return model[key].Unsupported();
  }
  return absl::OkStatus();
}

}  // namespace

// Merges a word in place. The word starts with one token in each cell. A merged token covers
// several cells, and its id is in the first of them. Its other cells are negative, and the second
// and the last hold minus its width, so that both of its neighbours can be found in one step.
class Bpe::Merger {
 public:
  Merger(const Merges& merges, Word& cells)
      : merges_(merges), cells_(cells), size_(static_cast<int>(cells.size())) {}

  void Run() {
    TournamentTree tree(size_, [this](int position) { return RankAt(position); });
    for (int left = tree.best(); tree.rank(left) != kNoMerge; left = tree.best()) {
      const int right = Next(left);
      const int end = Next(right);
      cells_[left] = merges_.Find(cells_[left], cells_[right])->token;
      cells_[left + 1] = cells_[right] = cells_[end - 1] = left - end;
      tree.Set(right, kNoMerge);
      tree.Set(left, RankAt(left));
      if (left > 0) tree.Set(Previous(left), RankAt(Previous(left)));
    }
    cells_.erase(std::remove_if(cells_.begin(), cells_.end(), [](int cell) { return cell < 0; }),
                 cells_.end());
  }

 private:
  int WidthFrom(int cell) const { return cell < size_ && cells_[cell] < 0 ? -cells_[cell] : 1; }
  int Next(int position) const { return position + WidthFrom(position + 1); }
  int Previous(int position) const { return position - WidthFrom(position - 1); }

  // The rank of merging the token at `position` with the next one.
  uint32_t RankAt(int position) const {
    const int next = Next(position);
    if (next == size_) return kNoMerge;
    const Merges::Merge* merge = merges_.Find(cells_[position], cells_[next]);
    return merge == nullptr ? kNoMerge : merge->rank;
  }

  const Merges& merges_;
  Word& cells_;
  int size_;
};

absl::Status CheckWordSize(std::string_view word) {
  if (word.size() <= kMaxWordBytes) return absl::OkStatus();
  return absl::OutOfRangeError(fmt::format("the text has a word of {} bytes, and the most is {}",
                                           word.size(), kMaxWordBytes));
}

absl::StatusOr<Bpe> Bpe::Read(const Setting& model, ModelTables tables, Alphabet alphabet) {
  RETURN_IF_ERROR(RefuseOtherModels(model));
  ASSIGN_OR_RETURN(const bool byte_fallback, model["byte_fallback"].AsBool(false));
  const bool is_byte_level = alphabet == Alphabet::kBytes;
  if (byte_fallback && is_byte_level) return model["byte_fallback"].Unsupported();
  RETURN_IF_ERROR(tables.status);
  ASSIGN_OR_RETURN(Vocabulary vocabulary,
                   Vocabulary::Create(std::exchange(tables.tokens, {}),
                                      std::exchange(tables.ids, {}), alphabet));
  Bpe bpe(std::move(vocabulary));
  const bool has_every_byte = (is_byte_level || byte_fallback) && bpe.FindByteTokens();
  if (!has_every_byte) RETURN_IF_ERROR(bpe.ReadUnknownToken(model));
  ASSIGN_OR_RETURN(bpe.merges_, Merges::FromList(tables.merges, bpe.vocabulary_));
  ASSIGN_OR_RETURN(bpe.ignore_merges_, model["ignore_merges"].AsBool(false));
  return bpe;
}

absl::StatusOr<Bpe> Bpe::FromScores(Vocabulary vocabulary,
                                    std::span<const std::optional<float>> scores,
                                    TokenId unknown_token, bool byte_fallback) {
  Bpe bpe(std::move(vocabulary));
  if (byte_fallback && !bpe.FindByteTokens()) {
    return Invalid("has byte_fallback, but not a piece for every byte");
  }
  bpe.unknown_token_ = unknown_token;
  bpe.fuse_unknown_ = true;
  ASSIGN_OR_RETURN(bpe.merges_, Merges::FromScores(scores, bpe.vocabulary_));
  return bpe;
}

bool Bpe::FindByteTokens() {
  const bool is_byte_level = vocabulary_.alphabet() == Alphabet::kBytes;
  for (size_t value = 0; value < byte_tokens_.size(); ++value) {
    const auto byte = static_cast<char>(value);
    byte_tokens_[value] =
        vocabulary_.FindBytes(is_byte_level ? std::string{byte} : SpellFallbackByte(byte));
  }
  return std::ranges::all_of(byte_tokens_, &std::optional<TokenId>::has_value);
}

absl::Status Bpe::ReadUnknownToken(const Setting& model) {
  if (model["unk_token"].is_null()) return absl::OkStatus();
  ASSIGN_OR_RETURN(fuse_unknown_, model["fuse_unk"].AsBool(false));
  ASSIGN_OR_RETURN(const std::string_view unknown, model["unk_token"].AsString());
  unknown_token_ = vocabulary_.FindSpelling(unknown);
  return unknown_token_ ? absl::OkStatus() : Invalid("model.unk_token is not in model.vocab");
}

absl::Status Bpe::Encode(std::string_view word, Visitor visit) const {
  while (!word.empty()) {
    const std::string_view part = word.substr(0, FirstPartSize(word));
    word.remove_prefix(part.size());
    RETURN_IF_ERROR(CheckWordSize(part));
    RETURN_IF_ERROR(visit(EncodePart(part)));
  }
  return absl::OkStatus();
}

Bpe::Word Bpe::EncodePart(std::string_view part) const {
  const std::optional<TokenId> token = vocabulary_.FindBytes(part);
  if (!token) return Merge(part);
  if (ignore_merges_ || is_whole_word_[*token]) return {*token};
  Word tokens = Merge(part);
  if (tokens == Word{*token}) is_whole_word_[*token] = true;
  return tokens;
}

size_t Bpe::FirstPartSize(std::string_view word) const {
  if (vocabulary_.alphabet() == Alphabet::kBytes || ignore_merges_) return word.size();
  std::string_view rest = word;
  std::string_view left = PopFirstCharacterBytes(rest);
  while (!rest.empty()) {
    const std::string_view right = PopFirstCharacterBytes(rest);
    // A character without a token becomes other tokens, of which MayJoin knows nothing.
    if (!merges_.MayJoin(left, right) && vocabulary_.FindBytes(left) &&
        vocabulary_.FindBytes(right)) {
      return right.data() - word.data();
    }
    left = right;
  }
  return word.size();
}

Bpe::Word Bpe::TokensBeforeMerging(std::string_view word) const {
  const bool is_byte_level = vocabulary_.alphabet() == Alphabet::kBytes;
  const auto has_token = [this](uint8_t byte) { return byte_tokens_[byte].has_value(); };
  Word tokens;
  tokens.reserve(word.size());
  // As in the `tokenizers` library, an unknown token is emitted only after any byte fallback tokens
  // that directly follow it.
  std::optional<TokenId> pending_unknown;
  const auto flush = [&] {
    if (pending_unknown) tokens.push_back(*pending_unknown);
    pending_unknown.reset();
  };
  while (!word.empty()) {
    std::optional<TokenId> token;
    std::string_view letter = word.substr(0, 1);
    if (is_byte_level) {
      token = byte_tokens_[static_cast<uint8_t>(letter[0])];
      word.remove_prefix(1);
    } else {
      letter = PopFirstCharacterBytes(word);
      token = vocabulary_.FindBytes(letter);
    }
    if (token) {
      flush();
      tokens.push_back(*token);
    } else if (std::ranges::all_of(letter, has_token)) {
      for (const uint8_t byte : letter) tokens.push_back(byte_tokens_[byte].value_or(0));
    } else {
      if (!fuse_unknown_) flush();
      pending_unknown = unknown_token_;
    }
  }
  flush();
  return tokens;
}

Bpe::Word Bpe::Merge(std::string_view word) const {
  Word tokens = TokensBeforeMerging(word);
  if (tokens.size() > 1) Merger(merges_, tokens).Run();
  return tokens;
}

int64_t Bpe::memory_bytes() const {
  return vocabulary_.memory_bytes() + merges_.memory_bytes() + is_whole_word_.capacity();
}

}  // namespace cistern::tokenizer
