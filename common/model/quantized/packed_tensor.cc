#include "common/model/quantized/packed_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "common/quant_row.h"
#include "common/stored_number.h"

namespace cistern {
namespace {

// Which four bits of an AWQ word hold each of its eight rows.
constexpr std::array kAwqNibbleOfRow = {0, 4, 1, 5, 2, 6, 3, 7};

float LoadScale(const std::byte* at, DType type) {
  return stored::WithStoredType(StorageFormatOf(type), [at]<typename Stored>(Stored) {
    return LoadNumber<Stored>(at).ToFloat();
  });
}

// Gives each code in the words a byte.
void SpreadCodes(std::span<const std::byte> words, int bits, uint8_t* codes) {
  if (bits == 8) {
    std::memcpy(codes, words.data(), words.size());
    return;
  }
  for (size_t i = 0; i < words.size(); ++i) {
    const auto pair = static_cast<uint8_t>(words[i]);
    codes[2 * i] = pair & 15U;
    codes[(2 * i) + 1] = pair >> 4U;
  }
}

}  // namespace

// The rows that one call of ReadRows fills. They are numbered as in the tensor.
class PackedTensor::Batch {
 public:
  Batch(std::span<const InputFile> files, const Traits& traits, int first_row,
        std::span<std::byte> out)
      : files_(files),
        first_(out, traits.format, traits.cols),
        row_bytes_(UnpackedRowBytes(traits.format, traits.cols)),
        rows_{first_row, first_row + static_cast<int>(std::ssize(out) / row_bytes_)} {}

  uint8_t* Codes(int row) const { return InRow(row, first_.codes); }
  float* Scales(int row) const { return InRow(row, first_.scales); }
  uint8_t* ZeroPoints(int row) const { return InRow(row, first_.zero_points); }

  absl::Status ReadAwqCodes(const StoredGrid& grid) const {
    return ForEachTile(
        files_, grid, AllOf(first_.codes), RunsOfRows(8), kQuantRun, [&](const GridTile& tile) {
          for (int item = tile.items.first; item < tile.items.end; ++item) {
            for (int col = tile.lines.first; col < tile.lines.end; col += kQuantRun) {
              std::array<uint32_t, kQuantRun> words{};
              for (int i = 0; i < kQuantRun; ++i)
                words[i] = LoadNumber<uint32_t>(tile.At(col + i, item));
              const IndexRange rows = RowsIn({item, item + 1}, 8);
              for (int row = rows.first; row < rows.end; ++row) {
                const int shift = 4 * kAwqNibbleOfRow[row % 8];
                std::ranges::transform(words, Codes(row) + col, [shift](uint32_t word) {
                  return static_cast<uint8_t>((word >> shift) & 15U);
                });
              }
            }
          }
        });
  }

  absl::Status ReadGptqCodes(const StoredGrid& grid, int bits) const {
    constexpr int kLines = 16;  // Enough to fill a cache line of a row's codes.
    const int per_word = 32 / bits;
    const IndexRange lines = {0, AllOf(first_.codes).end / per_word};
    return ForEachTile(files_, grid, lines, rows_, kLines, [&](const GridTile& tile) {
      for (int row = tile.items.first; row < tile.items.end; ++row) {
        for (int line = tile.lines.first; line < tile.lines.end; line += kLines) {
          const int count = std::min(kLines, tile.lines.end - line);
          std::array<uint32_t, kLines> words{};
          for (int i = 0; i < count; ++i) words[i] = LoadNumber<uint32_t>(tile.At(line + i, row));
          SpreadCodes(std::as_bytes(std::span(words).first(count)), bits,
                      Codes(row) + (int64_t{line} * per_word));
        }
      }
    });
  }

  // For a tensor that has a line for each row.
  absl::Status ReadCodesByRow(const StoredGrid& grid, int bits) const {
    const int64_t per_item = grid.item_bytes * 8 / bits;
    return ForEachTile(files_, grid, rows_, {0, grid.items_per_line}, 1, [&](const GridTile& tile) {
      const size_t size = static_cast<size_t>(tile.items.size()) * grid.item_bytes;
      for (int row = tile.lines.first; row < tile.lines.end; ++row) {
        SpreadCodes({tile.At(row, tile.items.first), size}, bits,
                    Codes(row) + (tile.items.first * per_item));
      }
    });
  }

  template <typename Visit>
  void ForEachRowOfCodes(const Visit& visit) const {
    for (int row = rows_.first; row < rows_.end; ++row) {
      visit(std::span(Codes(row), first_.codes.size()));
    }
  }

  // For a tensor with an item for each span of each `rows_per_item` rows. Calls
  // `visit(row, span, item)`.
  template <typename Visit>
  absl::Status ForEachSpan(const StoredGrid& grid, bool is_transposed, int rows_per_item,
                           const Visit& visit) const {
    const auto visit_tile = [&](const GridTile& tile) {
      const IndexRange rows = RowsIn(is_transposed ? tile.items : tile.lines, rows_per_item);
      const IndexRange spans = is_transposed ? tile.lines : tile.items;
      for (int row = rows.first; row < rows.end; ++row) {
        const int run = row / rows_per_item;
        for (int span = spans.first; span < spans.end; ++span) {
          visit(row, span, is_transposed ? tile.At(span, run) : tile.At(run, span));
        }
      }
    };
    const IndexRange spans = AllOf(first_.scales);
    const IndexRange runs = RunsOfRows(rows_per_item);
    return is_transposed ? ForEachTile(files_, grid, spans, runs, 1, visit_tile)
                         : ForEachTile(files_, grid, runs, spans, 1, visit_tile);
  }

 private:
  static IndexRange AllOf(const auto& list) { return {0, static_cast<int>(list.size())}; }

  template <typename T>
  T* InRow(int row, std::span<T> in_first_row) const {
    return in_first_row.data() + ((row - rows_.first) * (row_bytes_ / int64_t{sizeof(T)}));
  }

  // The tensor's rows are cut into runs of this length. Which runs have rows of the batch?
  IndexRange RunsOfRows(int length) const {
    return {rows_.first / length, CeilDiv(rows_.end, length)};
  }

  // The batch's rows in those runs.
  IndexRange RowsIn(IndexRange runs, int length) const {
    return {std::max(rows_.first, runs.first * length), std::min(rows_.end, runs.end * length)};
  }

  std::span<const InputFile> files_;
  QuantRow<std::byte> first_;
  int64_t row_bytes_;
  IndexRange rows_;
};

absl::Status PackedTensor::ReadRows(std::span<const InputFile> files, int first_row,
                                    std::span<std::byte> out) const {
  if (out.empty()) return absl::OkStatus();
  const Batch batch(files, traits(), first_row, out);
  RETURN_IF_ERROR(ReadCodes(batch));
  RETURN_IF_ERROR(ReadScales(batch));
  return grids_.zero_points ? ReadZeroPoints(batch) : absl::OkStatus();
}

absl::StatusOr<std::vector<int>> PackedTensor::ReadColumnSpans(
    std::span<const InputFile> files) const {
  if (!grids_.column_spans) return std::vector<int>();
  const StoredGrid& grid = *grids_.column_spans;
  std::vector<int> spans(traits().cols);
  RETURN_IF_ERROR(
      files[grid.file].Read(grid.offset_bytes, std::as_writable_bytes(std::span(spans))));
  return spans;
}

absl::Status PackedTensor::ReadCodes(const Batch& batch) const {
  const int bits = BitsOf(scheme_.code);
  switch (scheme_.packing) {
    case Packing::kAwq:
      return batch.ReadAwqCodes(grids_.codes);
    case Packing::kGptq:
      return batch.ReadGptqCodes(grids_.codes, bits);
    case Packing::kWords:
      return batch.ReadCodesByRow(grids_.codes, bits);
    case Packing::kBytes:
      break;
  }
  RETURN_IF_ERROR(batch.ReadCodesByRow(grids_.codes, bits));
  if (scheme_.code != CodeType::kFp8) {
    batch.ForEachRowOfCodes([](std::span<uint8_t> codes) {
      for (uint8_t& code : codes) code ^= 0x80U;
    });
    return absl::OkStatus();
  }
  uint8_t largest = 0;
  batch.ForEachRowOfCodes([&largest](std::span<const uint8_t> codes) {
    uint8_t own = largest;
    for (const uint8_t code : codes) own = std::max<uint8_t>(own, code & 0x7FU);
    largest = own;
  });
  if (!std::isnan(Fp8Value(largest))) return absl::OkStatus();
  return Invalid("{} has a weight that is not a number", grids_.codes.label);
}

absl::Status PackedTensor::ReadScales(const Batch& batch) const {
  bool are_finite = true;
  RETURN_IF_ERROR(batch.ForEachSpan(grids_.scales, scheme_.is_transposed(), scheme_.rows_per_scale,
                                    [&](int row, int span, const std::byte* item) {
                                      const float scale = LoadScale(item, scheme_.scale_type);
                                      are_finite = are_finite && std::isfinite(scale);
                                      batch.Scales(row)[span] = scale;
                                    }));
  if (are_finite) return absl::OkStatus();
  return Invalid("{} has a scale that is infinite or not a number", grids_.scales.label);
}

absl::Status PackedTensor::ReadZeroPoints(const Batch& batch) const {
  const StoredGrid& grid = grids_.zero_points.value();
  const int bits = BitsOf(scheme_.code);
  const int middle = 1 << (bits - 1);
  const int largest = (1 << bits) - 1;
  const int per_word = scheme_.codes_per_word();
  const bool is_in_words = grid.item_bytes > 1;

  // GPTQModel takes one from every code of a word in a single subtraction, so a zero point of 0
  // borrows from the next. A single addition undoes that.
  const uint32_t ones = scheme_.zero_points_stored_minus_one ? ~uint32_t{0} / largest : 0;
  const auto load = [&](int row, const std::byte* item) {
    if (!is_in_words) return LoadNumber<int8_t>(item) + middle;
    const int in_word = row & (per_word - 1);
    const int place = scheme_.packing == Packing::kAwq ? kAwqNibbleOfRow[in_word] : in_word;
    return static_cast<int>(((LoadNumber<uint32_t>(item) + ones) >> (place * bits)) & largest);
  };
  std::optional<int> wrong;
  RETURN_IF_ERROR(batch.ForEachSpan(
      grid, scheme_.is_transposed(), is_in_words ? per_word : scheme_.rows_per_scale,
      [&](int row, int span, const std::byte* item) {
        const int zero_point = load(row, item);
        if (scheme_.is_symmetric ? zero_point != middle : zero_point < 0 || zero_point > largest) {
          wrong = zero_point;
        } else if (!scheme_.is_symmetric) {
          batch.ZeroPoints(row)[span] = static_cast<uint8_t>(zero_point);
        }
      }));
  if (!wrong) return absl::OkStatus();
  if (!scheme_.is_symmetric) {
    return Invalid("{} has a zero point of {}, which does not fit {} bits", grid.label,
                   *wrong - middle, bits);
  }
  // The middle, read in the other format, is off by one. Using it would shift every weight.
  const bool is_other_format = *wrong == middle + (scheme_.zero_points_stored_minus_one ? 1 : -1);
  const std::string remedy = fmt::format(
      "{}set \"sym\": false in quantization_config (or quantize_config.json) to use the stored "
      "zero points",
      is_other_format ? "check \"checkpoint_format\", and if that is right, " : "");
  return Invalid("{} has a zero point of {}, but \"sym\": true implies {}; {}", grid.label, *wrong,
                 middle, remedy);
}

}  // namespace cistern
