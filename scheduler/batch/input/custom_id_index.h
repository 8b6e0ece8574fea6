#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "common/status.h"
#include "scheduler/batch/temporary_file.h"

namespace cistern {

// The custom ids that a job has seen, as a hash table in a temporary file. Its memory does not grow
// with the number of rows, and it takes at most 144 bytes of disk for each.
class CustomIdIndex {
 public:
  // Records that `line`, which is positive, has this id. If an earlier line has it, returns that
  // line instead.
  absl::StatusOr<std::optional<int64_t>> Insert(std::string_view id, int64_t line);

 private:
  struct Entry {
    std::array<uint64_t, 2> hash{};
    int64_t line = 0;  // Zero in an empty slot.
  };

  struct Table {
    // If the table already has an entry with this hash, returns that entry's line instead.
    absl::StatusOr<std::optional<int64_t>> Insert(const Entry& entry) const;

    TemporaryFile file;
    uint64_t num_slots = 0;
  };

  absl::Status Grow();

  std::optional<Table> table_;
  uint64_t num_entries_ = 0;
};

}  // namespace cistern
