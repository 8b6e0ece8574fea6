#include "common/model/quantized/column_cut.h"

#include <algorithm>
#include <numeric>

#include "common/quant_row.h"

namespace cistern {

ColumnCut::ColumnCut(const QuantizedTensor::Traits& tensor, int first_col, int cols)
    : tensor_(tensor),
      first_col_(first_col),
      cols_(cols),
      stored_format_(tensor.format),
      stored_cols_(cols) {
  const int num_spans = CountsOf(tensor.format, tensor.cols).scales;
  if (cols == tensor.cols) return;
  if (tensor.has_scattered_spans) {
    // The plan is made before the order is read, so it allows for the most padding.
    stored_format_.span = kQuantRun;
    stored_cols_ =
        std::min(tensor.cols, (cols + (num_spans * (kQuantRun - 1))) / kQuantRun * kQuantRun);
  } else {
    stored_format_.span = num_spans == 1 ? cols : std::gcd(tensor.format.span, first_col);
  }
}

absl::Status ColumnCut::Gather(std::span<const int> column_spans) {
  const int span = tensor_.format.span;
  const int num_spans = CountsOf(tensor_.format, tensor_.cols).scales;
  std::vector<int> sizes(num_spans);
  std::vector<std::vector<int>> own_inputs(num_spans);
  for (int col = 0; col < tensor_.cols; ++col) {
    const int index = column_spans[col];
    if (index < 0 || index >= num_spans) {
      return Invalid("column {} is in group {}, but there are {} groups", col, index, num_spans);
    }
    if (++sizes[index] > std::min(span, tensor_.cols - (index * span))) {
      return Invalid("group {} has more columns than the group size of {} leaves it", index, span);
    }
    if (col >= first_col_ && col < first_col_ + cols_) {
      own_inputs[index].push_back(col - first_col_);
    }
  }
  for (int index = 0; index < num_spans; ++index) {
    input_order_.insert(input_order_.end(), own_inputs[index].begin(), own_inputs[index].end());
    input_order_.resize(RoundUp<size_t>(input_order_.size(), kQuantRun), -1);
    gathered_spans_.resize(CeilDiv<size_t>(input_order_.size(), stored_format_.span), index);
  }
  input_order_.resize(stored_cols_, -1);
  gathered_spans_.resize(CountsOf(stored_format_, stored_cols_).scales, 0);
  return absl::OkStatus();
}

void ColumnCut::Apply(std::span<const std::byte> whole_row, std::span<std::byte> stored_row) const {
  const QuantRow from(whole_row, tensor_.format, tensor_.cols);
  const QuantRow to(stored_row, stored_format_, stored_cols_);
  for (size_t span = 0; span < to.scales.size(); ++span) {
    const size_t source = tensor_.has_scattered_spans
                              ? gathered_spans_[span]
                              : (first_col_ + (span * stored_format_.span)) / tensor_.format.span;
    to.scales[span] = from.scales[source];
    if (!to.minimums.empty()) to.minimums[span] = from.minimums[source];
    if (!to.zero_points.empty()) to.zero_points[span] = from.zero_points[source];
  }
  if (tensor_.has_scattered_spans) {
    std::ranges::transform(input_order_, to.codes.begin(), [&](int input) {
      return input < 0 ? uint8_t{0} : from.codes[first_col_ + input];
    });
    return;
  }
  const auto copy_from = [](auto source, int first, auto target) {
    if (!target.empty()) std::ranges::copy(source.subspan(first, target.size()), target.begin());
  };
  const int first_group = first_col_ / GroupSizeOf(stored_format_.code);
  copy_from(from.codes, first_col_, to.codes);
  copy_from(from.steps, first_group, to.steps);
  copy_from(from.minimum_steps, first_group, to.minimum_steps);
}

}  // namespace cistern
