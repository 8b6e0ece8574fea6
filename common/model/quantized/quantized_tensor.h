// A quantised matrix in a checkpoint. Each way of packing one in a file implements this.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/model/input_file.h"
#include "common/quant_format.h"
#include "common/status.h"

namespace cistern {

// Knows where its numbers are, and holds none of them. Thread-safe. `files` are the open
// ModelLayout::files, and an error names the file and the tensor.
class QuantizedTensor {
 public:
  struct Traits {
    QuantFormat format;  // Holds its values exactly.
    int cols = 0;        // A multiple of kQuantRun.

    // The file has a row for each column, so a read costs the same for few rows as for many.
    bool is_transposed = false;

    // A span's columns are not consecutive, as with GPTQ's activation order. It has no steps.
    bool has_scattered_spans = false;
  };

  explicit QuantizedTensor(const Traits& traits) : traits_(traits) {}
  virtual ~QuantizedTensor() = default;

  const Traits& traits() const { return traits_; }

  // Fills `out` with whole QuantRows from `first_row` on, with the columns in the model's order.
  // `out` comes filled with zeros. Takes at most 256 KiB of other memory.
  virtual absl::Status ReadRows(std::span<const InputFile> files, int first_row,
                                std::span<std::byte> out) const = 0;

  // The span of each column, unchecked. Called only if the spans are scattered.
  virtual absl::StatusOr<std::vector<int>> ReadColumnSpans(
      std::span<const InputFile> /*files*/) const {
    return std::vector<int>();
  }

 private:
  Traits traits_;
};

}  // namespace cistern
