// The `id` of an output row, which is all the state that resuming needs. It is a stored format:
//
//   batch_req_ VERSION SEED MODEL DEFAULTS ROW
//
// without the spaces, where the parts have 1, 16, 8, 8 and 16 hex digits.
//
//   Version 1  MODEL is a hash of the model's fingerprint, which only samples the weights.
//   Version 2  MODEL is a hash of its identity, which covers every byte of them, and DEFAULTS also
//              covers the input's format.
//
// ROW covers the row's text after conversion to UTF-8. So the encoding needs no part of its own: a
// job resumes with another one only if every row that has an answer still reads the same.
//
// A new output has version 2, and a resumed one keeps its version.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/batch/input/row.h"

namespace cistern {

inline constexpr std::string_view kRowIdPrefix = "batch_req_";

enum class IdVersion : char { kSampledWeights = '1', kAllWeights = '2' };

inline bool StartsWithIdVersion(std::string_view text) {
  return text.starts_with(static_cast<char>(IdVersion::kSampledWeights)) ||
         text.starts_with(static_cast<char>(IdVersion::kAllWeights));
}

// `model` is the fingerprint or the identity, as the version says.
uint32_t HashOfModel(std::string_view model);
uint32_t HashOfDefaults(IdVersion version, const RowDefaults& defaults, InputFormat format);

// What all the rows of one job share.
struct JobStamp {
  static JobStamp Of(std::string_view model_identity, const RowDefaults& defaults,
                     InputFormat format);

  IdVersion version = IdVersion::kAllWeights;
  uint64_t seed = 0;
  uint32_t model = 0;
  uint32_t defaults = 0;

  friend bool operator==(const JobStamp&, const JobStamp&) = default;
};

struct RowId {
  static std::optional<RowId> Parse(std::string_view text);
  std::string ToString() const;

  JobStamp job;
  uint64_t row_digest = 0;
};

}  // namespace cistern
