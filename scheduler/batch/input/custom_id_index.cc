#include "scheduler/batch/input/custom_id_index.h"

#include <xxhash.h>

#include <utility>

namespace cistern {
namespace {

constexpr size_t kSlotsPerRead = 64;

}  // namespace

absl::StatusOr<std::optional<int64_t>> CustomIdIndex::Insert(std::string_view id, int64_t line) {
  if (!table_ || 2 * num_entries_ >= table_->num_slots) RETURN_IF_ERROR(Grow());
  const XXH128_hash_t hash = XXH3_128bits(id.data(), id.size());
  const Entry entry{.hash = {hash.low64, hash.high64}, .line = line};
  ASSIGN_OR_RETURN(const std::optional<int64_t> earlier, table_->Insert(entry));
  if (!earlier) ++num_entries_;
  return earlier;
}

absl::StatusOr<std::optional<int64_t>> CustomIdIndex::Table::Insert(const Entry& entry) const {
  for (uint64_t slot = entry.hash[0];; ++slot) {
    const auto offset_bytes = static_cast<int64_t>(slot % num_slots * sizeof(Entry));
    Entry found;
    RETURN_IF_ERROR(file.Read(offset_bytes, std::as_writable_bytes(std::span(&found, 1))));
    if (found.line == 0) {
      RETURN_IF_ERROR(file.Write(offset_bytes, std::as_bytes(std::span(&entry, 1))));
      return std::nullopt;
    }
    if (found.hash == entry.hash) return found.line;
  }
}

absl::Status CustomIdIndex::Grow() {
  ASSIGN_OR_RETURN(TemporaryFile file, TemporaryFile::Create());
  Table larger{std::move(file), table_ ? 2 * table_->num_slots : kSlotsPerRead};
  std::array<Entry, kSlotsPerRead> entries;
  for (uint64_t slot = 0; table_ && slot < table_->num_slots; slot += entries.size()) {
    RETURN_IF_ERROR(table_->file.Read(static_cast<int64_t>(slot * sizeof(Entry)),
                                      std::as_writable_bytes(std::span(entries))));
    for (const Entry& entry : entries) {
      if (entry.line != 0) RETURN_IF_ERROR(larger.Insert(entry).status());
    }
  }
  table_ = std::move(larger);
  return absl::OkStatus();
}

}  // namespace cistern
