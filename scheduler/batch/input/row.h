#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/batch/input/row_splitter.h"
#include "scheduler/dialects/http_error.h"

namespace cistern {

// For the rows that do not give their own.
struct RowDefaults {
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  uint64_t job_seed = 0;  // Each row's seed is made from this and its number.
};

// A row of the input: a request to make, or the reason why there is none.
struct Row {
  int64_t number = 0;
  std::string place;  // For people, such as "line 7".
  std::string custom_id;
  uint64_t digest = 0;  // Of its number, id and text.

  std::string_view url;
  std::string model;  // The start of the JSON of that field, if the body has it.
  std::string body;   // With the defaults filled in.
  std::optional<HttpError> error;
};

// More than the defaults, and the framing of an RPC, add to a row's size.
inline constexpr int64_t kRowMarginBytes = 256;

// Checks the row's own form. What its body asks for is left to the server. A body of more than
// `max_bytes`, defaults aside, is an error.
Row ParseRow(const RowText& text, const RowDefaults& defaults, int64_t max_bytes);

}  // namespace cistern
