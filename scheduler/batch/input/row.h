#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/batch/input/row_splitter.h"
#include "scheduler/dialects/http_error.h"

namespace cistern {

// Values for the fields that a row leaves unset.
struct RowDefaults {
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  uint64_t job_seed = 0;  // Each row's seed is derived from this and its number.
};

// A parsed row of the input: either a request to run, or an error.
struct Row {
  int64_t number = 0;
  bool is_item = false;  // As in RowText.
  std::string location;  // For messages, such as "line 7".
  std::string custom_id;
  uint64_t digest = 0;  // A hash of its number, id and text, which the output stores.

  std::string_view url;
  std::string model;  // The body's `model` as JSON, truncated. Empty if it has none.
  std::string body;   // With the defaults filled in.
  std::optional<HttpError> error;
};

// An upper bound on what the defaults and an RPC's framing add to a row's size.
inline constexpr int64_t kRowMarginBytes = 256;

// Checks the form of the row, and leaves the body's fields for the server to check. A body of more
// than `max_bytes`, not counting the defaults, is an error.
Row ParseRow(const RowText& text, const RowDefaults& defaults, int64_t max_bytes);

}  // namespace cistern
