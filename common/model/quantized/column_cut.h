// How a rank's columns of a quantised tensor are laid out in its memory.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/model/quantized/quantized_tensor.h"

namespace cistern {

// A rank keeps the tensor's columns [first_col, first_col + cols). Both are whole runs.
//
// - If they start inside a span, the spans become shorter and their scales are repeated.
// - Scattered spans are gathered, so the stored columns are in another order than the inputs. A
//   rank that has only some of each span's columns pads them to whole runs.
class ColumnCut {
 public:
  ColumnCut(const QuantizedTensor::Traits& tensor, int first_col, int cols);

  // These follow from the shapes alone.
  const QuantFormat& stored_format() const { return stored_format_; }
  int stored_cols() const { return stored_cols_; }
  bool changes_rows() const { return tensor_.has_scattered_spans || cols_ != tensor_.cols; }

  // If the spans are scattered, call this before the two below, with ReadColumnSpans's result.
  absl::Status Gather(std::span<const int> column_spans);

  // As Matrix::input_order. Empty unless the spans are scattered.
  std::span<const int> input_order() const { return input_order_; }

  // Makes a stored QuantRow from a whole one of the tensor.
  void Apply(std::span<const std::byte> whole_row, std::span<std::byte> stored_row) const;

 private:
  QuantizedTensor::Traits tensor_;
  int first_col_;
  int cols_;
  QuantFormat stored_format_;
  int stored_cols_;
  std::vector<int> input_order_;
  std::vector<int> gathered_spans_;  // The tensor's span that each stored span is a part of.
};

}  // namespace cistern
