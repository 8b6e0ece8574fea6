#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/model/gguf/block_types.h"
#include "common/model/gguf/gguf_header.h"
#include "common/model/quantized/quantized_tensor.h"

namespace cistern {

// A quantised matrix in a GGUF file.
class GgufBlockTensor final : public QuantizedTensor {
 public:
  // `interleaved_head_size` is as in WeightPart.
  GgufBlockTensor(const GgufBlockType& type, int file, const GgufTensor& tensor,
                  int interleaved_head_size);

  absl::Status ReadRows(std::span<const InputFile> files, int first_row,
                        std::span<std::byte> out) const override;

 private:
  absl::Status ReadStoredRows(const InputFile& file, int first_row, std::span<std::byte> out) const;

  const GgufBlockType& type_;
  int file_;
  int64_t offset_bytes_;
  int block_bytes_;
  int interleaved_head_size_;
};

}  // namespace cistern
