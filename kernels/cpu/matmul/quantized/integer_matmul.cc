// Products of 8-bit activations and weights with integer levels. A thread rounds its rows into its
// own scratch, and then takes one panel at a time, a slab of inputs at a time, through all tiles of
// rows.
#include <algorithm>
#include <array>
#include <optional>
#include <type_traits>

#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/quantized/integer_matmul.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/matmul/quantized/amx_integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

// How far ahead of itself a tile fetches, when it is the only one of its panel.
constexpr int kCodeLookaheadBytes = 4096;

// The height of a tile on AMX, and so the most of any tile.
constexpr int kTallRows = 16;

// Rows of activations that are rounded together, over a range of inputs.
struct RowBlock {
  FloatTensor x;
  int first_input = 0;
  int depth = 0;
  std::byte* rounded = nullptr;  // Its tiles, one after another.
};

// The size of one row's RoundedGroups for that many inputs.
constexpr int64_t RoundedBytes(CodeType code, int64_t depth) {
  const int size = GroupSizeOf(code);
  return depth / size *
         (size == 16 ? int64_t{sizeof(RoundedGroup<16>)} : int64_t{sizeof(RoundedGroup<32>)});
}
static_assert(RoundedBytes(CodeType::kInt6, kMaxDepth) <= kMinProductScratchBytes);

template <typename Unit, CodeType kCode, bool kOnAmx>
class Multiplier {
 public:
  static void Run(const ProductSlice& slice, const Matrix& weight, std::span<float> scratch) {
#if HWY_TARGET == HWY_AVX3
    if constexpr (kOnAmx) {
      if (slice.x.rows < kTallRows)
        return Multiplier<Unit, kCode, false>::Run(slice, weight, scratch);
      const amx::TileShapes shapes = IntegerTileShapes(kCode);
      return RunBlocks(slice, weight, scratch);
    }
#endif
    RunBlocks(slice, weight, scratch);
  }

 private:
  using Group = RoundedGroup<GroupSizeOf(kCode)>;

  // Tiles are of about equal height, as a low one has too few sums to hide their latency.
  static int NextHeight(int rows_left) {
    if (kOnAmx && rows_left >= kTallRows) return kTallRows;
    return CeilDiv(rows_left, CeilDiv(rows_left, Unit::kMaxRows));
  }

  // If all inputs of all rows fit in the scratch, the next task need not round them again.
  static void RunBlocks(const ProductSlice& slice, const Matrix& weight, std::span<float> scratch) {
    const auto room = static_cast<int64_t>(scratch.size_bytes());
    const bool stay = slice.x.rows * RoundedBytes(kCode, weight.cols) <= room;
    const int max_depth = stay ? weight.cols : std::min(weight.cols, kMaxDepth);
    const auto max_rows = static_cast<int>(room / RoundedBytes(kCode, max_depth));
    // The rows are often in another core's cache, and memory should not idle while they come.
    const auto* codes = reinterpret_cast<std::byte*>(QuantPanel(weight, slice.first_output).codes);
    for (int line = 0; line < kCodeLookaheadBytes; line += 64) PrefetchToL2(codes + line);
    for (int first = 0; first < slice.x.rows; first += max_rows) {
      ProductSlice part = slice;
      part.x = slice.x.Rows(first, std::min(max_rows, slice.x.rows - first));
      part.out = slice.out.Rows(first, part.x.rows);
      for (int input = 0; input < weight.cols; input += max_depth) {
        const RowBlock block = {.x = part.x,
                                .first_input = input,
                                .depth = std::min(max_depth, weight.cols - input),
                                .rounded = std::as_writable_bytes(scratch).data()};
        if (!stay || !slice.repeats_rows) Round(block, weight);
        MultiplyBlock(block, weight, part);
      }
    }
  }

  static void Round(const RowBlock& block, const Matrix& weight) {
    constexpr int kSize = GroupSizeOf(kCode);
    const int bias = ByteBias<Unit>(weight.quant);
    auto* to = reinterpret_cast<Group*>(block.rounded);
    std::array<float, kSize> gathered;
    for (int row = 0, height = 0; row < block.x.rows; row += height) {
      height = NextHeight(block.x.rows - row);
      for (int input = block.first_input; input < block.first_input + block.depth; input += kSize) {
        for (int r = row; r < row + height; ++r) {
          if (weight.input_order == nullptr) {
            RoundGroup(RowOf(block.x, r) + input, bias, *to++);
          } else {
            GatherInputs(RowOf(block.x, r), weight.input_order + input, kSize, gathered.data());
            RoundGroup(gathered.data(), bias, *to++);
          }
        }
      }
    }
  }

  static void MultiplyBlock(const RowBlock& block, const Matrix& weight,
                            const ProductSlice& slice) {
    constexpr int kQuadBytes = RunWords(BitsOf(kCode)) * sizeof(uint32_t) / kRunQuads;
    int num_tiles = 0;
    for (int left = block.x.rows; left > 0; left -= NextHeight(left)) ++num_tiles;
    const int end = block.first_input + block.depth;
    GroupScales groups;
    for (int done = 0; done < slice.num_outputs; done += kPanelWidth) {
      const QuantPanel panel(weight, slice.first_output + done);
      for (int input = block.first_input; input < end; input += kSlabInputs) {
        const int depth = std::min(kSlabInputs, end - input);
        groups.Decode(panel, input, depth);
        // Several tiles each fetch their share of the next slab, so that memory is busy for as long
        // as the multipliers are.
        const int next = input + depth < end ? input + depth : weight.cols + block.first_input;
        const auto* ahead =
            reinterpret_cast<std::byte*>(panel.RunAt(num_tiles == 1 ? input : next));
        MultiplySlab(
            block, input, slice.num_outputs - done,
            {.codes = panel.RunAt(input),
             .num_runs = depth / kQuantRun,
             .scales = groups.scales.data(),
             .offsets = weight.quant.offset == OffsetType::kNone ? nullptr : groups.offsets.data(),
             .out = slice.out.data + done,
             .out_stride = slice.out.cols,
             .add = slice.add || input > 0,
             .ahead = num_tiles == 1 ? ahead + kCodeLookaheadBytes : ahead,
             .ahead_per_quad = CeilDiv(kQuadBytes, num_tiles)});
      }
    }
  }

  // All tiles of rows times one slab. Only `width` outputs are left in the matrix.
  static HWY_INLINE void MultiplySlab(const RowBlock& block, int input, int width,
                                      IntegerProduct product) {
#if HWY_TARGET == HWY_AVX3
    alignas(64)
        std::conditional_t<kOnAmx && kCode != CodeType::kInt8, SlabLevels, std::array<uint32_t, 1>>
            unpacked;
    const uint32_t* levels = product.codes;
    if constexpr (kOnAmx && kCode != CodeType::kInt8) {
      UnpackLevels<kCode>(product.codes, product.num_runs, unpacked);
      levels = unpacked.data();
    }
#endif
    for (int row = 0, height = 0; row < block.x.rows; row += height) {
      height = NextHeight(block.x.rows - row);
      product.x = block.rounded + (row * RoundedBytes(kCode, block.depth)) +
                  (height * RoundedBytes(kCode, input - block.first_input));
      const auto multiply = [&](const IntegerProduct& tile) HWY_ATTR {
#if HWY_TARGET == HWY_AVX3
        if (kOnAmx && height == kTallRows) return MultiplyOnAmx<GroupSizeOf(kCode)>(tile, levels);
#endif
        MultiplyLowTile(height, tile);
      };
      if (width >= kPanelWidth) {
        multiply(product);
      } else {
        WriteNarrow<kTallRows>(height, width, product, multiply);
      }
      product.out += height * product.out_stride;
      product.ahead += product.ahead_per_quad * product.num_runs * kRunQuads;
    }
  }

  template <int kRows = Unit::kMaxRows>
  static HWY_INLINE void MultiplyLowTile(int height, const IntegerProduct& product) {
    if (height == kRows) {
      MultiplyIntegerTile<Unit, kCode, kRows>(product);
    } else if constexpr (kRows > 1) {
      MultiplyLowTile<kRows - 1>(height, product);
    }
  }
};

template <typename Unit, bool kOnAmx = false>
class Integers final : public QuantizedKernel {
 public:
  constexpr explicit Integers(const char* name = nullptr) : name_(name) {}

  const char* Name() const override { return name_ != nullptr ? name_ : TargetName(); }

  // As for pairs of bf16: if the rounded rows do not fit in the scratch, a task needs more panels
  // to repay rounding them again.
  TaskShape BestTask(const Matrix& weight, int num_rows) const override {
    constexpr int kHeight = kOnAmx ? kTallRows : Unit::kMaxRows;
    constexpr int64_t kRoom = kMinPrivateScratchBytes;
    const CodeType code = weight.quant.code;
    const auto fit =
        static_cast<int>(kRoom / RoundedBytes(code, std::clamp(weight.cols, 512, kMaxDepth)));
    const int max_rows = fit / kHeight * kHeight;
    const bool stay = std::min(num_rows, max_rows) * RoundedBytes(code, weight.cols) <= kRoom;
    return {.max_rows = max_rows,
            .row_multiple = kHeight,
            .num_panels = (stay ? 16 : 64) * (32 / kPanelWidth),
            .panel_width = kPanelWidth};
  }

  void Multiply(const ProductSlice& slice, const Matrix& weight,
                std::span<float> scratch) const override {
    WithCodeType(weight.quant.code, [&](auto code) HWY_ATTR {
      CISTERN_CHECK(code != CodeType::kFp8);
      if constexpr (code != CodeType::kFp8)
        Multiplier<Unit, code, kOnAmx>::Run(slice, weight, scratch);
    });
  }

 private:
  const char* name_;
};

const MatrixKernel* IntegerKernel(IntegerUnit unit) {
#if HWY_TARGET == HWY_EMU128
  static constexpr Integers<PortableUnit> portable;
  return unit == IntegerUnit::kPlain ? &portable : nullptr;
#else
  static constexpr Integers<PairUnit> plain;
  static constexpr Integers<DotUnit> dots(HWY_TARGET == HWY_AVX3 ? "AVX-512 VNNI"
                                          : HWY_ARCH_ARM != 0    ? "NEON dot product"
                                                                 : "AVX-VNNI");
  if (unit == IntegerUnit::kPlain) return &plain;
  if (!byte_dots::CpuHasDots(sizeof(Vec))) return nullptr;
  if (unit == IntegerUnit::kDots) return &dots;
#if HWY_TARGET == HWY_AVX3
  static constexpr Integers<DotUnit, /*kOnAmx=*/true> tiles("AMX");
  if (amx::AskForTiles()) return &tiles;
#endif
  return nullptr;
#endif
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(IntegerKernel);

const MatrixKernel* IntegerKernel(IntegerUnit unit) {
  return HWY_DYNAMIC_DISPATCH(IntegerKernel)(unit);
}

}  // namespace cistern::cpu
#endif
