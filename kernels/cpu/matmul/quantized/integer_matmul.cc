// Products of 8-bit activations and weights with integer levels. A thread rounds its rows into its
// own scratch, and then takes one panel at a time, a slab of inputs at a time, through all tiles of
// rows.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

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

// The tiles for one unit and one code type.
struct Tiles {
  using Multiply = void (*)(const IntegerProduct& product);

  // Low tiles are of about equal height, as a very low one has too few sums to hide their latency.
  int NextHeight(int rows_left) const {
    if (tall != nullptr && rows_left >= kTallRows) return kTallRows;
    return CeilDiv(rows_left, CeilDiv(rows_left, max_low_rows));
  }

  std::array<Multiply, 6> low{};  // By height, from one row up.
  int max_low_rows = 0;
  bool signed_weights = false;
  void (*tall)(IntegerProduct product, int num_tiles) = nullptr;  // Only AMX has it.
};

template <typename Unit, CodeType kCode, int... kIndex>
constexpr Tiles LowTiles(std::integer_sequence<int, kIndex...> /*indices*/) {
  return {.low = {MultiplyIntegerTile<Unit, kCode, kIndex + 1>...},
          .max_low_rows = Unit::kMaxRows,
          .signed_weights = Unit::kSignedWeights};
}

template <typename Unit>
Tiles TilesOn(CodeType code) {
  return WithCodeType(code, [](auto type) -> Tiles {
    if constexpr (type == CodeType::kFp8) {
      std::abort();
    } else {
      return LowTiles<Unit, type>(std::make_integer_sequence<int, Unit::kMaxRows>());
    }
  });
}

// The size of one row's RoundedGroups for that many inputs.
constexpr int64_t RoundedBytes(CodeType code, int64_t depth) {
  return GroupSizeOf(code) == 16 ? depth / 16 * int64_t{sizeof(RoundedGroup<16>)}
                                 : depth / 32 * int64_t{sizeof(RoundedGroup<32>)};
}
static_assert(2 * RoundedBytes(CodeType::kInt6, kMaxDepth) <= kMinProductScratchBytes);

// The product of some rows and some panels, over a range of inputs.
struct Block {
  int num_terms() const { return slice.is_head ? 2 : 1; }
  int64_t term_bytes() const { return slice.x.rows * RoundedBytes(weight.quant.code, depth); }

  const Tiles& tiles;
  const Matrix& weight;
  ProductSlice slice;
  int first_input = 0;
  int depth = 0;
  std::byte* rounded = nullptr;  // The rows' RoundedGroups, by term and then by tile.
};

template <int kSize>
void RoundRows(const Block& block) {
  const FloatTensor x = block.slice.x;
  const int* const order = block.weight.input_order;
  const int bias = ByteBias(block.weight.quant, block.tiles.signed_weights);
  const int end = block.first_input + block.depth;
  auto* to = reinterpret_cast<RoundedGroup<kSize>*>(block.rounded);
  const int64_t term_groups = block.term_bytes() / int64_t{sizeof(*to)};
  std::array<float, kSize> gathered;
  std::array<float, kSize> lost;
  for (int first = 0, height = 0; first < x.rows; first += height) {
    height = block.tiles.NextHeight(x.rows - first);
    for (int input = block.first_input; input < end; input += kSize) {
      for (int row = first; row < first + height; ++row, ++to) {
        if (order != nullptr) GatherInputs(RowOf(x, row), order + input, kSize, gathered.data());
        RoundGroup(order != nullptr ? gathered.data() : RowOf(x, row) + input, bias, *to,
                   block.slice.is_head ? lost.data() : nullptr);
        if (block.slice.is_head) RoundGroup(lost.data(), bias, to[term_groups], nullptr);
      }
    }
  }
}

// One term of all tiles of rows times the slab that starts at `input`. The matrix has `width`
// outputs left.
HWY_INLINE void MultiplySlab(const Block& block, int term, int input, int width,
                             IntegerProduct& product) {
  const Tiles& tiles = block.tiles;
  const int num_rows = block.slice.x.rows;
  const int64_t bytes_before = RoundedBytes(block.weight.quant.code, input - block.first_input);
  const std::byte* const rounded = block.rounded + (term * block.term_bytes());
  for (int row = 0; row < num_rows;) {
    const int height = tiles.NextHeight(num_rows - row);
    // Tall tiles go together, so that they share the slab once it is unpacked.
    const int count = height == kTallRows && width >= kPanelWidth ? (num_rows - row) / height : 1;
    const auto multiply = [&](const IntegerProduct& first) {
      if (height == kTallRows) {
        tiles.tall(first, count);
      } else {
        tiles.low[height - 1](first);
      }
    };
    product.x = rounded + (row * product.x_row_bytes) + (height * bytes_before);
    if (width >= kPanelWidth) {
      multiply(product);
    } else {
      WriteNarrow<kTallRows>(height, width, product, multiply);
    }
    product.Skip(count, height);
    row += count * height;
  }
}

void MultiplyBlock(const Block& block) {
  const auto& [tiles, weight, slice, first_input, block_depth, rounded] = block;
  const int quad_bytes = RunWords(BitsOf(weight.quant.code)) * int{sizeof(uint32_t)} / kRunQuads;
  const bool has_offsets = weight.quant.offset != OffsetType::kNone;
  const int end = first_input + block_depth;
  int num_tiles = 0;
  for (int left = slice.x.rows; left > 0; left -= tiles.NextHeight(left)) {
    num_tiles += block.num_terms();
  }
  GroupScales groups;
  for (int done = 0; done < slice.num_outputs; done += kPanelWidth) {
    const QuantPanel panel(weight, slice.first_output + done);
    for (int input = first_input; input < end; input += kSlabInputs) {
      const int depth = std::min(kSlabInputs, end - input);
      groups.Decode(panel, input, depth);
      // Several tiles each fetch their share of the next slab, so that memory is busy for as long
      // as the multipliers are.
      const int next = input + depth < end ? input + depth : weight.cols + first_input;
      const auto* ahead = reinterpret_cast<std::byte*>(panel.RunAt(num_tiles == 1 ? input : next));
      IntegerProduct product = {.x_row_bytes = RoundedBytes(weight.quant.code, block_depth),
                                .codes = panel.RunAt(input),
                                .num_runs = depth / kQuantRun,
                                .scales = groups.scales.data(),
                                .offsets = has_offsets ? groups.offsets.data() : nullptr,
                                .out_stride = slice.out.cols,
                                .add = slice.add || input > 0,
                                .ahead = num_tiles == 1 ? ahead + kCodeLookaheadBytes : ahead,
                                .ahead_per_quad = CeilDiv(quad_bytes, num_tiles)};
      for (int term = 0; term < block.num_terms(); ++term, product.add = true) {
        product.out = slice.out.data + done;
        MultiplySlab(block, term, input, slice.num_outputs - done, product);
      }
    }
  }
}

class Integers final : public QuantizedKernel {
 public:
  using TilesFor = Tiles (*)(CodeType code);

  // Without a name, it has the vectors' own.
  constexpr explicit Integers(TilesFor tiles_for, const char* name = nullptr)
      : tiles_for_(tiles_for), name_(name) {}

  const char* Name() const override { return name_ != nullptr ? name_ : TargetName(); }

  // If the rounded rows do not fit in the scratch, a task needs more panels to repay rounding them
  // again.
  TaskShape BestTask(const Matrix& weight, int num_rows) const override {
    constexpr int64_t kRoom = kMinPrivateScratchBytes;
    const CodeType code = weight.quant.code;
    const Tiles tiles = tiles_for_(code);
    const int height = tiles.tall != nullptr ? kTallRows : tiles.max_low_rows;
    const int64_t row_bytes = RoundedBytes(code, std::clamp(weight.cols, 512, kMaxDepth));
    const int max_rows = static_cast<int>(kRoom / row_bytes) / height * height;
    const bool stay = std::min(num_rows, max_rows) * RoundedBytes(code, weight.cols) <= kRoom;
    return {.max_rows = max_rows,
            .row_multiple = height,
            .num_panels = (stay ? 512 : 2048) / kPanelWidth,
            .panel_width = kPanelWidth};
  }

  // If all inputs of all rows fit in the scratch, the next task need not round them again.
  void Multiply(const ProductSlice& slice, const Matrix& weight,
                std::span<float> scratch) const override {
    // The rows are often in another core's cache, and memory should not idle while they come.
    const QuantPanel panel(weight, slice.first_output);
    for (int line = 0; line < kCodeLookaheadBytes; line += 64) {
      PrefetchToL2(panel.scales + line);
      PrefetchToL2(reinterpret_cast<std::byte*>(panel.codes) + line);
    }
    const CodeType code = weight.quant.code;
    const Tiles tiles = tiles_for_(code);
    Block block = {.tiles = tiles,
                   .weight = weight,
                   .slice = slice,
                   .rounded = std::as_writable_bytes(scratch).data()};
    const int64_t room = static_cast<int64_t>(scratch.size_bytes()) / block.num_terms();
    const bool stay = slice.x.rows * RoundedBytes(code, weight.cols) <= room;
    const int max_depth = stay ? weight.cols : std::min(weight.cols, kMaxDepth);
    const auto round_rows = GroupSizeOf(code) == 16 ? RoundRows<16> : RoundRows<32>;
    const auto max_rows = static_cast<int>(room / RoundedBytes(code, max_depth));
    for (int first = 0; first < slice.x.rows; first += max_rows) {
      block.slice.x = slice.x.Rows(first, std::min(max_rows, slice.x.rows - first));
      block.slice.out = slice.out.Rows(first, block.slice.x.rows);
      for (block.first_input = 0; block.first_input < weight.cols; block.first_input += max_depth) {
        block.depth = std::min(max_depth, weight.cols - block.first_input);
        if (!stay || !slice.repeats_rows) round_rows(block);
        MultiplyBlock(block);
      }
    }
  }

 private:
  TilesFor tiles_for_;
  const char* name_;
};

#if HWY_TARGET == HWY_AVX3
Tiles TilesOnAmx(CodeType code) {
  Tiles tiles = TilesOn<DotUnit>(code);
  WithCodeType(code, [&tiles](auto type) {
    if constexpr (type != CodeType::kFp8) tiles.tall = MultiplyTallTiles<type>;
  });
  return tiles;
}
#endif

const MatrixKernel* IntegerKernel(IntegerUnit unit) {
  static constexpr Integers plain(TilesOn<PlainUnit>);
  if (unit == IntegerUnit::kPlain) return &plain;
#if HWY_TARGET != HWY_EMU128
  static constexpr Integers dots(TilesOn<DotUnit>, DotUnit::kName);
  if (unit == IntegerUnit::kDots && byte_dots::CpuHasDots(sizeof(Vec))) return &dots;
#endif
#if HWY_TARGET == HWY_AVX3
  static constexpr Integers tall(TilesOnAmx, "AMX");
  if (unit == IntegerUnit::kAmx && byte_dots::CpuHasDots(sizeof(Vec)) && amx::AskForTiles())
    return &tall;
#endif
  return nullptr;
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
