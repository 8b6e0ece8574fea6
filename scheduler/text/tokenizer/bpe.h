#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/merges.h"
#include "scheduler/text/tokenizer/model_tables.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/vocabulary.h"

namespace cistern::tokenizer {

// OUT_OF_RANGE if the word is over kMaxWordBytes.
absl::Status CheckWordSize(std::string_view word);

// Byte pair encoding: a word starts as a token for each byte or character, and the pair of
// neighbours with the best rank, the leftmost among equals, is merged until none is left.
// Thread-safe.
class Bpe {
 public:
  using Visitor = absl::FunctionRef<absl::Status(std::span<const TokenId>)>;

  static absl::StatusOr<Bpe> Read(const Setting& model, ModelTables tables, Alphabet alphabet);

  // A SentencePiece model. Merges::FromScores describes `scores`.
  static absl::StatusOr<Bpe> FromScores(Vocabulary vocabulary,
                                        std::span<const std::optional<float>> scores,
                                        TokenId unknown_token, bool byte_fallback);

  // Visits the word's tokens, several at a time, and stops at the visitor's first error.
  //
  // A SentencePiece-style tokenizer treats a whole text as one word. To bound memory, a word of
  // characters is split into parts wherever no merge could span the split, which changes no token.
  // A part of n bytes takes time n log n and 12 n bytes of memory. A part of more than
  // kMaxWordBytes is OUT_OF_RANGE.
  absl::Status Encode(std::string_view word, Visitor visit) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  std::optional<TokenId> TokenOfByte(uint8_t byte) const { return byte_tokens_[byte]; }
  int64_t memory_bytes() const;

 private:
  using Word = absl::InlinedVector<TokenId, 32>;
  class Merger;

  explicit Bpe(Vocabulary vocabulary)
      : vocabulary_(std::move(vocabulary)), is_whole_word_(vocabulary_.size()) {}

  // Fills in `byte_tokens_`. Returns whether every byte has a token.
  bool FindByteTokens();
  absl::Status ReadUnknownToken(const Setting& model);

  size_t FirstPartSize(std::string_view word) const;
  Word EncodePart(std::string_view part) const;
  Word TokensBeforeMerging(std::string_view word) const;
  Word Merge(std::string_view word) const;

  Vocabulary vocabulary_;
  Merges merges_;
  bool ignore_merges_ = false;  // A word that is itself a token skips merging.

  // The token for each byte. A byte-level model starts every word from these. Other models use them
  // only for a character that has no token (byte fallback).
  std::array<std::optional<TokenId>, 256> byte_tokens_;
  std::optional<TokenId> unknown_token_;  // Replaces text with no token. If unset, it is dropped.
  bool fuse_unknown_ = false;             // A run of unknown characters becomes one token.

  // By id: whether the token's bytes, as a word, have been seen to encode as that token. Most words
  // of real text are such tokens, so this does the work of a cache without its memory or its lock.
  mutable std::vector<std::atomic<bool>> is_whole_word_;
};

}  // namespace cistern::tokenizer
