// The ops on quantised rows that multiply nothing. Each is one kernel for every format and type,
// since all threads take the same branches.
#include "common/quant_row.h"
#include "kernels/cuda/device/slices.cuh"
#include "kernels/cuda/quantized/launch.h"
#include "kernels/cuda/quantized/levels.cuh"

namespace cistern::cuda {
namespace {

static_assert(kPieceCols == kVectorSize);

constexpr int kUnpackWarps = 8;
constexpr float kLargestFp8 = 448;

__device__ Vector Load16(const std::byte* from, DType dtype) {
  return dtype == DType::kF16 ? Load(reinterpret_cast<const F16*>(from))
                              : Load(reinterpret_cast<const Bf16*>(from));
}

__device__ void Store16(const Vector& values, std::byte* to, DType dtype) {
  if (dtype == DType::kF16) {
    Store(values, reinterpret_cast<F16*>(to));
  } else {
    Store(values, reinterpret_cast<Bf16*>(to));
  }
}

__device__ std::byte* Place16(const Tensor& tensor, int row, int col) {
  return reinterpret_cast<std::byte*>(RowOf<uint16_t>(tensor, row) + col);
}

__device__ void StoreScale(const PackedMatrix& matrix, float value, std::byte* list,
                           int64_t index) {
  const DType type = matrix.format.scale_type;
  if (type == DType::kF32) {
    reinterpret_cast<float*>(list)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(list)[index] =
        type == DType::kF16 ? Pack<F16>(value, 0) : Pack<Bf16>(value, 0);
  }
}

// Other rows share a word of high bits, and may be stored at the same time.
__device__ void StoreNarrowPiece(uint64_t codes, int bits, std::byte* tile, int row, int piece) {
  uint32_t low = 0;
  uint32_t high = 0;
#pragma unroll
  for (int i = 0; i < kPieceCols; ++i) {
    const auto code = static_cast<uint8_t>(codes >> 8 * i);
    const int shift = (4 * (i / 2)) + (16 * (i % 2));
    low |= (code & 15U) << shift;
    high |= static_cast<uint32_t>(code >> 4U) << shift;
  }
  *reinterpret_cast<uint32_t*>(tile + LowBitsOffset(row, piece)) = low;
  if (bits == 4) return;
  const HighBits place = HighBitsOf(bits, row, piece);
  auto* word = reinterpret_cast<uint32_t*>(tile + place.offset);
  atomicAnd(word, ~((0x11111111U * ((1U << (bits - 4)) - 1)) << place.shift));
  atomicOr(word, high << place.shift);
}

// Block i takes the QuantRow that is i * row_bytes after `first`.
__global__ void PackRow(QuantRow<const std::byte> first, int64_t row_bytes, int first_row,
                        PackedMatrix matrix) {
  const auto own = [&]<typename T>(std::span<const T> list) {
    return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(list.data()) +
                                      (BlockX() * row_bytes));
  };
  const int row = first_row + BlockX();
  const PackedNumbers& lists = matrix.numbers;
#pragma unroll 1
  for (int i = Thread(); i < matrix.num_spans; i += NumThreads()) {
    const int64_t index = matrix.SpanIndex(row, i);
    StoreScale(matrix, own(first.scales)[i], lists.scales, index);
    if (lists.minimums) StoreScale(matrix, own(first.minimums)[i], lists.minimums, index);
    if (lists.zero_points) lists.zero_points[index] = std::byte{own(first.zero_points)[i]};
  }
#pragma unroll 1
  for (int i = Thread(); i < std::ssize(first.steps); i += NumThreads()) {
    const int64_t index = matrix.GroupIndex(row, i);
    lists.steps[index] = static_cast<std::byte>(own(first.steps)[i]);
    if (lists.minimum_steps == nullptr) continue;
    lists.minimum_steps[index] = static_cast<std::byte>(own(first.minimum_steps)[i]);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = Thread(); i < matrix.num_runs * kPiecesPerRun; i += NumThreads()) {
    const auto* words = reinterpret_cast<const uint32_t*>(own(first.codes) + (i * kPieceCols));
    const uint64_t codes = words[0] | (uint64_t{words[1]} << 32U);
    const int run = i / kPiecesPerRun;
    const int piece = i % kPiecesPerRun;
    std::byte* tile = matrix.Tile(row / kPanelRows, run);
    if (matrix.bits < 8) {
      StoreNarrowPiece(codes, matrix.bits, tile, row % kPanelRows, piece);
      continue;
    }
    reinterpret_cast<uint64_t*>(tile + (row % kPanelRows * matrix.row_stride()))[piece] = codes;
    // Fp8Pair() takes a NaN for a number, so the span's scale carries the fault instead.
    constexpr uint64_t kEachByte = 0x0101010101010101;
    const bool has_nan = (((codes & (0x7F * kEachByte)) + kEachByte) & (0x80 * kEachByte)) != 0;
    if (matrix.format.code == CodeType::kFp8 && has_nan) {
      StoreScale(matrix, kNaN, lists.scales, matrix.SpanIndex(row, run / matrix.span_runs));
    }
  }
}

__device__ Levels LoadAnyLevels(const PackedMatrix& matrix, unsigned row, unsigned col) {
  const std::byte* tile = matrix.Tile(row / kPanelRows, static_cast<int>(col / kQuantRun));
  const auto load = [&]<CodeType kCode>(std::integral_constant<CodeType, kCode>) {
    return LoadLevels<F16, kCode>(tile, matrix.row_stride(), static_cast<int>(row % kPanelRows),
                                  static_cast<int>(col % kQuantRun / kPieceCols));
  };
  switch (matrix.format.code) {
    case CodeType::kInt4:
      return load(std::integral_constant<CodeType, CodeType::kInt4>());
    case CodeType::kInt5:
      return load(std::integral_constant<CodeType, CodeType::kInt5>());
    case CodeType::kInt6:
      return load(std::integral_constant<CodeType, CodeType::kInt6>());
    case CodeType::kInt8:
      return load(std::integral_constant<CodeType, CodeType::kInt8>());
    case CodeType::kTable4:
      return load(std::integral_constant<CodeType, CodeType::kTable4>());
    case CodeType::kFp8:
      return load(std::integral_constant<CodeType, CodeType::kFp8>());
  }
  __builtin_unreachable();
}

// The weights of the piece that starts at `col`, with the bits that Dequantize() gives.
__device__ Vector LoadWeights(const PackedMatrix& matrix, int row, int col) {
  const Levels levels = LoadAnyLevels(matrix, row, col);
  const Factors factors =
      LoadFactors(matrix, matrix.numbers, matrix.SpanIndex(row, col / matrix.format.span),
                  matrix.GroupIndex(row, col * matrix.groups_per_run() / kQuantRun));
  Vector weights;
#pragma unroll
  for (int i = 0; i < kPieceCols; ++i) {
    const float2 pair = Unpack<F16>(levels[i / 2]);
    weights[i] =
        (factors.scale * ((i % 2 == 0 ? pair.x : pair.y) + factors.shift)) - factors.minimum;
  }
  return weights;
}

// A warp takes a tile, eight rows at a time.
__global__ void UnpackTiles(PackedMatrix matrix, int first_row, Tensor out) {
  const int run = (BlockX() * kUnpackWarps) + Warp();
  if (run >= matrix.num_runs) return;
  const int col = (run * kQuantRun) + (Lane() % kPiecesPerRun * kPieceCols);
  const int end = std::min((BlockY() + 1) * kPanelRows, out.rows);
#pragma unroll 1
  for (int row = (BlockY() * kPanelRows) + (Lane() / kPiecesPerRun); row < end; row += 8) {
    Store16(LoadWeights(matrix, first_row + row, col), Place16(out, row, col), out.dtype);
  }
}

// Either stores the scaled rows of tokens, or adds the rows of positions.
struct TableLookUp {
  const TokenId* tokens = nullptr;
  TokenRange own;
  float scale = 1;
  const RowPlace* places = nullptr;
};

__global__ void LookUpRows(PackedMatrix table, TableLookUp look_up, Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  float* place = RowOf<float>(out, BlockX()) + col;
  const bool adds = look_up.places != nullptr;
  const int id = adds ? look_up.places[BlockX()].position : look_up.tokens[BlockX()];
  Vector row{};
  if (adds || look_up.own.Contains(id)) row = LoadWeights(table, id - look_up.own.first, col);
  row = Map([&](float value) { return value * look_up.scale; }, row);
  Store(adds ? Map(Plus(), Load(place), row) : row, place);
}

__global__ void ReorderRow(Tensor x, const int* order, Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  const uint16_t* row = RowOf<uint16_t>(x, BlockX());
  const auto input = [&](int i) -> uint32_t { return order[i] < 0 ? 0 : row[order[i]]; };
  const auto pair = [&](int i) { return input(col + i) | (input(col + i + 1) << 16U); };
  *reinterpret_cast<uint4*>(Place16(out, BlockX(), col)) = {pair(0), pair(2), pair(4), pair(6)};
}

// To nearest, and ties to even. sm_80 has no instruction for it.
__device__ uint32_t RoundToFp8(float value) {
  // This gives the number E4M3's exponent field, and makes it subnormal where E4M3 is.
  const uint32_t bits = __float_as_uint(fminf(fabsf(value), kLargestFp8) * 0x1p-120F);
  const uint32_t magnitude = (bits + 0x7FFFFU + ((bits >> 20U) & 1U)) >> 20U;
  return magnitude | ((__float_as_uint(value) >> 24U) & 0x80U);
}

__global__ void RoundRowToFp8(Tensor x, Fp8Rows out) {
  const int stride = NumThreads() * kVectorSize;
  // Magnitudes are compared by their bits, so that a NaN is the largest. Even zeros get a scale.
  uint32_t own_largest = __float_as_uint(0x1p-100F);
#pragma unroll 1
  for (int col = Thread() * kVectorSize; col < x.cols; col += stride) {
    const Vector values = Load16(Place16(x, BlockX(), col), x.dtype);
#pragma unroll
    for (const float value : values) {
      own_largest = std::max(own_largest, __float_as_uint(value) & 0x7FFFFFFFU);
    }
  }
  const float largest = __uint_as_float(BlockReduce<uint64_t>(own_largest, Larger()));
  if (Thread() == 0) out.scales[BlockX()] = largest * (1 / kLargestFp8);
  const float factor = kLargestFp8 / largest;
#pragma unroll 1
  for (int col = Thread() * kVectorSize; col < x.cols; col += stride) {
    const Vector values = Load16(Place16(x, BlockX(), col), x.dtype);
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      codes |= uint64_t{RoundToFp8(values[i] * factor)} << 8 * i;
    *reinterpret_cast<uint64_t*>(out.codes + (int64_t{BlockX()} * x.cols) + col) = codes;
  }
}

// With one span, the weight's scales are in the order of its rows.
__global__ void ScaleFp8Row(float factor, const float* row_scales, PackedMatrix weight,
                            const float* bias, Columns out) {
  const int col = ColumnInSlice();
  if (col >= out.count) return;
  const std::byte* first_scale = weight.numbers.scales + (col * weight.scale_bytes);
  const Vector scales = weight.format.scale_type == DType::kF32
                            ? Load(reinterpret_cast<const float*>(first_scale))
                            : Load16(first_scale, weight.format.scale_type);
  const float row_scale = factor * row_scales[BlockX()];
  std::byte* place = Place16(out.whole, BlockX(), out.first + col);
  Store16(
      Map([=](float sum, float scale, float term) { return fmaf(sum * scale, row_scale, term); },
          Load16(place, out.whole.dtype), scales,
          bias == nullptr ? Vector{} : Load(bias + out.first + col)),
      place, out.whole.dtype);
}

}  // namespace

void PackQuantRows(cudaStream_t stream, std::span<const std::byte> rows, int first_row,
                   const Matrix& matrix) {
  const int64_t row_bytes = UnpackedRowBytes(matrix);
  PackRow<<<std::ssize(rows) / row_bytes, SliceThreads({.cols = matrix.cols}), 0, stream>>>(
      QuantRow(rows, matrix.quant, matrix.cols), row_bytes, first_row, PackedMatrix(matrix));
}

void UnpackRows(cudaStream_t stream, const Matrix& matrix, int first_row, Tensor out) {
  const PackedMatrix packed(matrix);
  const dim3 grid(CeilDiv(packed.num_runs, kUnpackWarps), CeilDiv(out.rows, kPanelRows));
  UnpackTiles<<<grid, std::min(packed.num_runs, kUnpackWarps) * kWarpSize, 0, stream>>>(
      packed, first_row, out);
}

void EmbedQuantized(cudaStream_t stream, const Matrix& table, TokenRange own, const TokenId* tokens,
                    float scale, Tensor out) {
  LookUpRows<<<SlicesOf(out), SliceThreads(out), 0, stream>>>(
      PackedMatrix(table), {.tokens = tokens, .own = own, .scale = scale}, out);
}

void AddQuantizedPositions(cudaStream_t stream, const RowPlace* places, const Matrix& table,
                           Tensor out) {
  LookUpRows<<<SlicesOf(out), SliceThreads(out), 0, stream>>>(PackedMatrix(table),
                                                              {.places = places}, out);
}

void ReorderColumns(cudaStream_t stream, Tensor x, const int* order, Tensor out) {
  ReorderRow<<<SlicesOf(out), SliceThreads(out), 0, stream>>>(x, order, out);
}

void RoundRowsToFp8(cudaStream_t stream, Tensor x, Fp8Rows out) {
  RoundRowToFp8<<<x.rows, SliceThreads(x), 0, stream>>>(x, out);
}

void ScaleFp8Product(cudaStream_t stream, float factor, const float* row_scales,
                     const Matrix& weight, const float* bias, Columns out) {
  ScaleFp8Row<<<SlicesOf(out.shape()), SliceThreads(out.shape()), 0, stream>>>(
      factor, row_scales, PackedMatrix(weight), bias, out);
}

}  // namespace cistern::cuda
