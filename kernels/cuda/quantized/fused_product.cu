// Products with quantised weights that are unpacked in registers, so that few rows take about as
// long as the packed weights take to read.
//
// A block takes one panel and up to 32 rows, and its warps share out the panel's tiles. Each warp
// streams its tiles through a ring of its own in shared memory, and so waits for no other. The
// tensor cores multiply a group's levels, and its scale and offset are applied to their sums.
//
// A lane's piece stands for columns that are not neighbours on the tensor cores. That changes no
// sum, as the rows are loaded in the same order.
#include "kernels/cuda/device/tensor_cores.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/quantized/launch.h"
#include "kernels/cuda/quantized/levels.cuh"

namespace cistern::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kFewestTilesPerWarp = 8;

// The tensor cores take 16 outputs and 8 rows at a time.
constexpr int kOutputHalves = kPanelRows / 16;
constexpr int kRowSets = kFusedRows / 8;

// A lane has sums for this many of the panel's outputs, which are eight apart.
constexpr int kLaneOutputs = kPanelRows / 8;

constexpr int kCopyBytes = 16;

// Where a stage has its tile's numbers of each kind, with room for the most that any format has.
constexpr int kMinimumsOffset = 4 * kPanelRows;
constexpr int kZeroPointsOffset = kMinimumsOffset + (4 * kPanelRows);
constexpr int kStepsOffset = kZeroPointsOffset + kPanelRows;
constexpr int kMinimumStepsOffset = kStepsOffset + (2 * kPanelRows);
constexpr int kNumbersBytes = kMinimumStepsOffset + (2 * kPanelRows);
static_assert(kNumbersBytes <= kWarpSize * kCopyBytes);

// Sixteen of these fit the 99 KiB that a block may have on every GPU.
constexpr int kWarpBytes = 5760;

// A warp's ring, and at the end its sums, with padding that keeps lanes in different banks.
using WarpMemory = std::array<std::byte, kWarpBytes>;
using WarpSums = std::array<std::array<float, kPanelRows + 4>, kFusedRows>;
static_assert(sizeof(WarpSums) <= kWarpBytes);

__device__ std::byte* MemoryOfWarp(int warp) {
  return SharedAs<std::array<WarpMemory, kMostWarps>>()[warp].data();
}

template <CodeType kCode>
struct alignas(kCopyBytes) Stage {
  std::byte codes[kPanelRows * kQuantRun / 8 * BitsOf(kCode)];
  std::byte numbers[kNumbersBytes];
};

// Copies consecutive tiles to shared memory. Each lane also follows 16 bytes of one list of
// numbers, so one instruction copies all that a tile has of them, whatever the format.
class TileFetcher {
 public:
  __device__ TileFetcher(const PackedMatrix& matrix, int panel, int first_run, int num_tiles)
      : codes_(matrix.Tile(panel, first_run) + (Lane() / 2 * matrix.row_stride()) +
               (Lane() % 2 * kCopyBytes)),
        tiles_left_(num_tiles) {
    const int row = panel * kPanelRows;
    const auto follow = [&](int offset, const std::byte* list, int64_t first_byte, int row_bytes) {
      const int own = (Lane() * kCopyBytes) - offset;
      if (list == nullptr || own < 0 || own >= row_bytes * kPanelRows) return;
      numbers_ = list + first_byte + own;
      numbers_stride_ = row_bytes * kPanelRows;
    };
    const PackedNumbers& lists = matrix.numbers;
    const int64_t span = matrix.SpanIndex(row, first_run / matrix.span_runs);
    const int64_t group = matrix.GroupIndex(row, first_run * matrix.groups_per_run());
    follow(0, lists.scales, span * matrix.scale_bytes, matrix.scale_bytes);
    follow(kMinimumsOffset, lists.minimums, span * matrix.scale_bytes, matrix.scale_bytes);
    follow(kZeroPointsOffset, lists.zero_points, span, 1);
    follow(kStepsOffset, lists.steps, group, matrix.groups_per_run());
    follow(kMinimumStepsOffset, lists.minimum_steps, group, matrix.groups_per_run());
    period_ = Lane() * kCopyBytes < kStepsOffset ? matrix.span_runs : 1;
    uses_left_ = period_ - (first_run % period_);
  }

  // Makes a group of copies, which is empty after the last tile.
  template <CodeType kCode>
  __device__ void FetchNext(const PackedMatrix& matrix, Stage<kCode>& stage) {
    if (tiles_left_-- > 0) {
      constexpr int kRest = sizeof(stage.codes) - kLowTileBytes;
      const int own = Lane() * kCopyBytes;
      StartCopy(codes_, &stage.codes[own], /*wanted=*/true);
      if (own < kRest) {
        StartCopy(codes_ + (kPanelRows / 2 * matrix.row_stride()),
                  &stage.codes[kLowTileBytes + own], /*wanted=*/true);
      }
      if (numbers_ != nullptr) StartCopy(numbers_, &stage.numbers[own], /*wanted=*/true);
      codes_ += matrix.tile_stride();
      if (--uses_left_ == 0) {
        numbers_ += numbers_stride_;
        uses_left_ = period_;
      }
    }
    EndCopyGroup();
  }

 private:
  const std::byte* codes_;
  int tiles_left_;
  const std::byte* numbers_ = nullptr;
  int numbers_stride_ = 0;
  int period_;  // How many tiles share this lane's numbers.
  int uses_left_;
};

// For each of a lane's outputs. A weight is scale * level + offset.
struct GroupFactors {
  std::array<float, kLaneOutputs> scales;
  std::array<float, kLaneOutputs> offsets;
};

// Each lane works out one output's factors, and then takes those that it needs from the others.
__device__ GroupFactors ShareFactors(const PackedMatrix& matrix, std::byte* numbers, int group,
                                     bool has_offset) {
  const Factors own = LoadFactors(matrix,
                                  {numbers, numbers + kMinimumsOffset, numbers + kZeroPointsOffset,
                                   numbers + kStepsOffset, numbers + kMinimumStepsOffset},
                                  Lane(), (group * kPanelRows) + Lane());
  const auto share = [](float value) {
    std::array<float, kLaneOutputs> values;
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      values[i] = __shfl_sync(kAllLanes, value, (Lane() / 4) + (8 * i));
    }
    return values;
  };
  GroupFactors factors = {.scales = share(own.scale), .offsets = {}};
  if (has_offset) factors.offsets = share(fmaf(own.scale, own.shift, -own.minimum));
  return factors;
}

using PanelLevels = std::array<Levels, kLaneOutputs>;
using PanelSums = std::array<Sums, kOutputHalves>;

// Adds one group's terms for eight rows, of which this lane has the piece `x`.
template <typename T>
__device__ void AddGroup(const PanelLevels& levels, const GroupFactors& factors, bool has_offset,
                         uint4 x, PanelSums& sums) {
  const auto multiply = [x](const Levels& top, const Levels& bottom) {
    Sums product{};
    MultiplyAdd<T>({top[0], bottom[0], top[1], bottom[1]}, x.x, x.y, product);
    MultiplyAdd<T>({top[2], bottom[2], top[3], bottom[3]}, x.z, x.w, product);
    return product;
  };
  const auto add = [&](const std::array<float, kLaneOutputs>& by, const PanelSums& terms) {
#pragma unroll
    for (int i = 0; i < 4 * kOutputHalves; ++i) {
      sums[i / 4][i % 4] = fmaf(by[i / 2], terms[i / 4][i % 4], sums[i / 4][i % 4]);
    }
  };
  add(factors.scales, {multiply(levels[0], levels[1]), multiply(levels[2], levels[3])});
  if (!has_offset) return;
  // A product with ones leaves each row's sum in the lanes that need it.
  constexpr uint32_t kOne = PowerOfTwo<T>(0);
  const Sums row_sums = multiply({kOne, kOne, kOne, kOne}, {kOne, kOne, kOne, kOne});
  add(factors.offsets, {row_sums, row_sums});
}

// Adds up the warps' sums, in their order. `out` starts at the block's first row.
template <typename T>
__device__ void StorePanel(const std::array<PanelSums, kRowSets>& sums, int panel,
                           const float* bias, const Columns& out) {
  const auto sums_of = [](int warp) -> WarpSums& {
    return *reinterpret_cast<WarpSums*>(MemoryOfWarp(warp));
  };
#pragma unroll
  for (int i = 0; i < 4 * kOutputHalves * kRowSets; ++i) {
    const int set = i / (4 * kOutputHalves);
    const int half = i / 4 % kOutputHalves;
    sums_of(Warp())[(8 * set) + ColOfSum(i % 4)][(16 * half) + RowOfSum(i % 4)] =
        sums[set][half][i % 4];
  }
  __syncthreads();
  const int output = (panel * kPanelRows) + Lane();
  if (output >= out.count) return;
#pragma unroll 1
  for (int row = Warp(); row < out.whole.rows; row += NumWarps()) {
    float sum = 0;
#pragma unroll 1
    for (int warp = 0; warp < NumWarps(); ++warp) sum += sums_of(warp)[row][Lane()];
    StoreOutput<T>(sum, bias, row, out.first + output, out.whole);
  }
}

// Blocks that share a panel are neighbours, so all but the first find it in the L2 cache.
template <typename T, CodeType kCode>
__global__ __launch_bounds__(kMostWarps* kWarpSize) void MultiplyPanel(Tensor x,
                                                                       PackedMatrix weight,
                                                                       const float* bias,
                                                                       Columns out) {
  constexpr int kStages = kWarpBytes / sizeof(Stage<kCode>);
  constexpr int kGroups = kQuantRun / GroupSizeOf(kCode);
  // The compiler then knows the strides.
  weight.format.code = kCode;
  weight.bits = BitsOf(kCode);
  const bool has_offset = IsInteger(kCode) && weight.format.offset != OffsetType::kNone;

  const unsigned blocks_per_panel = CeilDiv(x.rows, kFusedRows);
  const int panel = static_cast<int>(blockIdx.x / blocks_per_panel);
  const int first_row = static_cast<int>(blockIdx.x % blocks_per_panel) * kFusedRows;
  const int num_rows = std::min(x.rows - first_row, int{kFusedRows});
  const int tiles_per_warp = CeilDiv(weight.num_runs, NumWarps());
  const int first_run = Warp() * tiles_per_warp;
  const int num_tiles = std::min(tiles_per_warp, weight.num_runs - first_run);

  auto* ring = reinterpret_cast<Stage<kCode>*>(MemoryOfWarp(Warp()));
  TileFetcher fetcher(weight, panel, first_run, num_tiles);
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) fetcher.FetchNext(weight, ring[i]);
  AwaitEarlierKernels();

  const int piece = Lane() % kPiecesPerRun;
  const T* own_x =
      RowOf<T>(x, first_row + (Lane() / 4)) + (first_run * kQuantRun) + (piece * kPieceCols);
  std::array<uint4, kRowSets> pieces{};
  const auto load_piece = [&](int tile, int set) {
    if (tile >= num_tiles || (8 * set) + (Lane() / 4) >= num_rows) return;
    pieces[set] = *reinterpret_cast<const uint4*>(own_x + (8 * set * x.cols) + (tile * kQuantRun));
  };
#pragma unroll
  for (int set = 0; set < kRowSets; ++set) load_piece(0, set);

  std::array<PanelSums, kRowSets> sums{};
#pragma unroll 1
  for (int tile = 0; tile < num_tiles; ++tile) {
    Stage<kCode>& stage = ring[static_cast<unsigned>(tile) % kStages];
    AwaitCopyGroups<kStages - 1>();
    __syncwarp();
    PanelLevels levels;
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      levels[i] = LoadLevels<T, kCode>(stage.codes, kQuantRun, (Lane() / 4) + (8 * i), piece);
    }
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const GroupFactors factors = ShareFactors(weight, stage.numbers, group, has_offset);
      // Where a run has two groups, the lanes that hold the other one's columns give zeros.
      const bool takes_part = piece * kGroups / kPiecesPerRun == group;
#pragma unroll
      for (int set = 0; set < kRowSets; ++set) {
        if (8 * set >= num_rows) break;
        const uint4 own = takes_part ? pieces[set] : uint4{};
        if (takes_part) load_piece(tile + 1, set);
        AddGroup<T>(levels, factors, has_offset, own, sums[set]);
      }
    }
    __syncwarp();
    fetcher.FetchNext(weight, stage);
  }
  out.whole.data = Columns::All(out.whole).RowData(first_row);
  out.whole.rows = num_rows;
  StorePanel<T>(sums, panel, bias, out);
}

using FusedKernel = void (*)(Tensor, PackedMatrix, const float*, Columns);

FusedKernel FusedKernelFor(DType dtype, CodeType code) {
  return With16BitType(dtype, [code]<typename T>(T) -> FusedKernel {
    switch (code) {
      case CodeType::kInt4:
        return MultiplyPanel<T, CodeType::kInt4>;
      case CodeType::kInt5:
        return MultiplyPanel<T, CodeType::kInt5>;
      case CodeType::kInt6:
        return MultiplyPanel<T, CodeType::kInt6>;
      case CodeType::kInt8:
        return MultiplyPanel<T, CodeType::kInt8>;
      case CodeType::kTable4:
        return MultiplyPanel<T, CodeType::kTable4>;
      case CodeType::kFp8:
        return MultiplyPanel<T, CodeType::kFp8>;
    }
    std::abort();
  });
}

}  // namespace

cudaError_t PrepareFusedProduct(DType dtype, CodeType code) {
  return AllowSharedBytes(FusedKernelFor(dtype, code), kMostWarps * kWarpBytes);
}

void FusedProduct(cudaStream_t stream, int num_multiprocessors, Tensor x, const Matrix& weight,
                  const float* bias, Columns out) {
  const PackedMatrix packed(weight);
  const int num_panels = CeilDiv(out.count, kPanelRows);
  // With panels to spare, two blocks share a multiprocessor, and one works while the other starts.
  // The warps decide the order of a sum, so their number must not depend on the rows.
  const int most_warps = num_panels > num_multiprocessors ? kMostWarps / 2 : kMostWarps;
  const int warps = std::clamp(packed.num_runs / kFewestTilesPerWarp, 1, most_warps);
  LaunchEarly(stream,
              {num_panels * CeilDiv(x.rows, kFusedRows), warps * kWarpSize, warps * kWarpBytes},
              FusedKernelFor(x.dtype, weight.quant.code), x, packed, bias, out);
}

}  // namespace cistern::cuda
