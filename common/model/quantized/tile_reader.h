// Reads a rectangle out of a two-dimensional tensor, in few system calls and little memory.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include "common/model/input_file.h"
#include "common/status.h"

namespace cistern {

// A tensor as its file has it: lines of items, one line after another.
struct StoredGrid {
  std::string label;  // The file and the tensor, for messages.
  int file = 0;       // An index into ModelLayout::files.
  int64_t offset_bytes = 0;
  int item_bytes = 1;
  int items_per_line = 0;
};

struct IndexRange {
  int size() const { return end - first; }

  int first = 0;
  int end = 0;
};

// A part of the rectangle. Lines and items are numbered as in the whole tensor.
struct GridTile {
  const std::byte* At(int line, int item) const {
    return data + ((line - lines.first) * line_stride) + (int64_t{item - items.first} * item_bytes);
  }

  IndexRange lines;
  IndexRange items;
  const std::byte* data = nullptr;
  int64_t line_stride = 0;
  int item_bytes = 1;
};

template <typename Number>
Number LoadNumber(const std::byte* at) {
  Number number{};
  std::memcpy(&number, at, sizeof(number));
  return number;
}

// Calls `visit` with tiles that cover the rectangle once. Each has a multiple of `line_step` lines,
// unless it has the last line. The step is at most 32.
absl::Status ForEachTile(std::span<const InputFile> files, const StoredGrid& grid, IndexRange lines,
                         IndexRange items, int line_step,
                         absl::FunctionRef<void(const GridTile&)> visit);

}  // namespace cistern
