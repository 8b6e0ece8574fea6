#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "scheduler/batch/input/batch_input.h"
#include "scheduler/batch/input/custom_id_index.h"
#include "scheduler/batch/input/row.h"

namespace cistern {

// Reads and parses a job's rows, in order. A row that repeats an earlier row's id gets an error.
class RowReader {
 public:
  // Every body that it returns fits in `max_request_bytes`, even inside an RPC.
  RowReader(BatchInput& input, int64_t max_request_bytes)
      : input_(input), max_row_bytes_(max_request_bytes - kRowMarginBytes) {}

  const BatchInput& input() const { return input_; }

  // Returns nothing at the end. It fails with CANCELLED soon after `should_stop` returns true.
  absl::StatusOr<std::optional<Row>> Next(const RowDefaults& defaults,
                                          const std::function<bool()>& should_stop) {
    if (put_back_) return std::exchange(put_back_, std::nullopt);
    ASSIGN_OR_RETURN(const std::optional<RowText> text, input_.Next(max_row_bytes_, should_stop));
    if (!text) return std::nullopt;
    Row row = ParseRow(*text, defaults, max_row_bytes_);
    ASSIGN_OR_RETURN(const std::optional<int64_t> earlier, ids_.Insert(row.custom_id, text->line));
    if (earlier && !row.error) {
      row.error = {400, fmt::format("custom_id: line {} already has this id", *earlier),
                   "custom_id", "duplicate_custom_id"};
    }
    return row;
  }

  // The next call of Next returns this row again.
  void PutBack(Row row) { put_back_ = std::move(row); }

  // BatchInput describes these two.
  absl::StatusOr<bool> HasMoreRows() {
    if (put_back_) return true;
    return input_.HasMoreRows();
  }
  absl::Status Rewind() {
    ids_ = CustomIdIndex();
    put_back_.reset();
    return input_.Rewind();
  }

 private:
  BatchInput& input_;
  int64_t max_row_bytes_;
  CustomIdIndex ids_;
  std::optional<Row> put_back_;
};

}  // namespace cistern
