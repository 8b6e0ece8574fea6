#include "scheduler/text/tokenizer/vocabulary.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "scheduler/text/tokenizer/byte_alphabet.h"

namespace cistern::tokenizer {

absl::StatusOr<Vocabulary> Vocabulary::Create(const StringList& spellings,
                                              std::span<const TokenId> ids, Alphabet alphabet) {
  if (ids.empty()) return Invalid("model.vocab has no tokens");
  constexpr int kGap = -1;
  std::vector<int> entry_of_id(std::ranges::max(ids) + 1, kGap);
  for (int entry = 0; entry < spellings.size(); ++entry) {
    if (entry_of_id[ids[entry]] != kGap) return Invalid("model.vocab has id {} twice", ids[entry]);
    entry_of_id[ids[entry]] = entry;
  }

  Vocabulary vocabulary;
  vocabulary.alphabet_ = alphabet;
  vocabulary.num_tokens_ = spellings.size();
  vocabulary.slots_.assign(std::bit_ceil(2 * ids.size()), kEmptySlot);
  for (const int entry : entry_of_id) {
    if (entry == kGap) {
      vocabulary.bytes_.Append("");
    } else if (!vocabulary.Append(spellings[entry])) {
      return Invalid("model.vocab has the token with id {} twice", ids[entry]);
    }
  }
  vocabulary.bytes_.ShrinkToFit();
  return vocabulary;
}

bool Vocabulary::Append(std::string_view spelling) {
  const TokenId token = size();
  const std::optional<std::string> bytes =
      alphabet_ == Alphabet::kBytes ? ReadSpelling(spelling) : std::string(spelling);
  if (!bytes) {
    bytes_.Append(spelling);
    return outside_alphabet_.emplace(std::string(spelling), token).second;
  }
  TokenId& slot = slots_[SlotOf(*bytes)];
  if (slot != kEmptySlot) return false;
  slot = token;
  bytes_.Append(*bytes);
  return true;
}

size_t Vocabulary::SlotOf(std::string_view bytes) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(bytes) & mask;
  while (slots_[slot] != kEmptySlot && bytes_[slots_[slot]] != bytes) slot = (slot + 1) & mask;
  return slot;
}

std::optional<TokenId> Vocabulary::FindBytes(std::string_view bytes) const {
  const TokenId token = slots_[SlotOf(bytes)];
  return token == kEmptySlot ? std::nullopt : std::optional(token);
}

std::optional<TokenId> Vocabulary::FindSpelling(std::string_view spelling) const {
  if (alphabet_ == Alphabet::kCharacters) return FindBytes(spelling);
  if (const std::optional<std::string> bytes = ReadSpelling(spelling)) return FindBytes(*bytes);
  const auto found = outside_alphabet_.find(std::string(spelling));
  return found == outside_alphabet_.end() ? std::nullopt : std::optional(found->second);
}

int64_t Vocabulary::memory_bytes() const {
  int64_t bytes = bytes_.memory_bytes() + slots_.capacity() * sizeof(TokenId) +
                  outside_alphabet_.capacity() * sizeof(decltype(outside_alphabet_)::value_type);
  for (const auto& [spelling, token] : outside_alphabet_) bytes += spelling.capacity();
  return bytes;
}

}  // namespace cistern::tokenizer
