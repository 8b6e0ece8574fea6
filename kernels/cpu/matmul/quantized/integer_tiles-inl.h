// Tiles of a product in integers. Activations are rounded to 8 bits in groups that match the
// weights' own. A group's products are summed exactly in integers, scaled, and added to the output
// in f32, group after group. So an output's bits depend on neither the tile nor the other rows.
#if defined(CISTERN_KERNELS_CPU_INTEGER_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_INTEGER_TILES_INL_H_
#undef CISTERN_KERNELS_CPU_INTEGER_TILES_INL_H_
#else
#define CISTERN_KERNELS_CPU_INTEGER_TILES_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cpu/byte_dots.h"
#include "kernels/cpu/matmul/quantized/quant_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

using IntVec = hn::Vec<Ints>;

// One row's activations for a group. A tile's are [groups, rows].
template <int kSize>
struct RoundedGroup {
  std::array<uint32_t, kSize / kQuadInputs> quads;  // From -127 to 127.
  float scale;
  float sum;      // Of the rounded values, which the weights' offset multiplies.
  int32_t start;  // Starts the integer sum, and cancels the bias in the weights' bytes.
};

// If a number is not finite, neither is the scale. `lost`, unless it is null, gets each number
// minus its rounded value.
template <int kSize>
HWY_INLINE void RoundGroup(const float* x, int weight_bias, RoundedGroup<kSize>& to, float* lost) {
  constexpr int kVectors = kSize / kLanes;
  Vec values[kVectors];
  IntVec largest = hn::BitCast(Ints(), Splat(0x1p-100F));  // As bits, so that a NaN wins.
  CISTERN_UNROLL for (ptrdiff_t v = 0; v < kVectors; ++v) {
    values[v] = Load(x + (v * kLanes));
    largest = hn::Max(largest, hn::BitCast(Ints(), hn::Abs(values[v])));
  }
  const float limit = hn::GetLane(hn::BitCast(Floats(), hn::MaxOfLanes(Ints(), largest)));
  const Vec factor = Splat(127 / limit);
  const float scale = limit * (1.0F / 127);
  const Vec shifter = Splat(0x1.8p23F);  // Adding it leaves the nearest integer in the low bits.
  const hn::Rebind<uint8_t, Floats> bytes;
  Vec total = hn::Zero(Floats());
  CISTERN_UNROLL for (ptrdiff_t v = 0; v < kVectors; ++v) {
    const Vec shifted = hn::MulAdd(values[v], factor, shifter);
    hn::StoreU(hn::TruncateTo(bytes, hn::BitCast(Words(), shifted)), bytes,
               reinterpret_cast<uint8_t*>(to.quads.data()) + (v * kLanes));
    const Vec level = shifted - shifter;
    total += level;
    if (lost != nullptr) Store(hn::NegMulAdd(level, Splat(scale), values[v]), lost + (v * kLanes));
  }
  const float sum = Sum(total);
  to.scale = scale;
  to.sum = sum * scale;
  to.start = std::isnan(sum) ? 0 : -weight_bias * static_cast<int>(sum);
}

// A unit multiplies quads. Its Sums<kBits> adds up a group's products for one vector of outputs,
// from weights of that many bits. Weights of 8 bits are signed if it says so, and all others are
// unsigned.

#if HWY_TARGET == HWY_EMU128

// For any CPU, and slow.
struct PlainUnit {
  static constexpr int kMaxRows = 2;
  static constexpr bool kSignedWeights = false;

  template <int kBits>
  struct Sums {
    HWY_INLINE Sums() {}  // NOLINT(modernize-use-equals-default): as in Tile.
    HWY_INLINE void Start(IntVec start) { total = start; }
    HWY_NOINLINE void Add(WordVec weights, WordVec x, int /*quad*/, int /*num_quads*/) {
      const uint32_t inputs = hn::GetLane(x);
      for (int shift = 0; shift < 32; shift += 8) {
        const WordVec weight = hn::ShiftRightSame(weights, shift) & hn::Set(Words(), 0xFFU);
        total +=
            hn::BitCast(Ints(), weight) * hn::Set(Ints(), static_cast<int8_t>(inputs >> shift));
      }
    }

    IntVec total;
  };
};

#else

// VNNI, or Arm's dot product.
struct DotUnit {
  static constexpr const char* kName = HWY_ARCH_ARM != 0 ? "NEON dot product"
                                       : kLanes == 16    ? "AVX-512 VNNI"
                                                         : "AVX-VNNI";
  static constexpr int kMaxRows = HWY_TARGET == HWY_AVX3 ? 6 : 4;
  static constexpr bool kSignedWeights = HWY_ARCH_ARM != 0;

  template <int kBits>
  struct Sums {
    HWY_INLINE Sums() {}  // NOLINT(modernize-use-equals-default): as in Tile.
    HWY_INLINE void Start(IntVec start) { total = start; }
    HWY_INLINE void Add(WordVec weights, WordVec x, int /*quad*/, int /*num_quads*/) {
      total.raw = byte_dots::AddDots(weights.raw, x.raw, total.raw);
    }

    IntVec total;
  };
};

// Sums pairs of products in 16 bits, for as many quads as cannot overflow them.
struct PlainUnit {
  static constexpr int kMaxRows = 4;
  static constexpr bool kSignedWeights = true;

  template <int kBits>
  struct Sums {
    using Pairs16 = hn::Vec<hn::Repartition<int16_t, Ints> >;
    static constexpr int kQuadsAtOnce = kBits == 8 ? 1 : 128 >> kBits;

    HWY_INLINE Sums() {}  // NOLINT(modernize-use-equals-default): as in Tile.
    HWY_INLINE void Start(IntVec start) { total = start; }
    HWY_INLINE void Add(WordVec weights, WordVec x, int quad, int num_quads) {
      const Pairs16 products{kBits == 8 ? byte_dots::SignedPairSums(weights.raw, x.raw)
                                        : byte_dots::PairSums(weights.raw, x.raw)};
      pairs = quad % kQuadsAtOnce == 0 ? products : pairs + products;
      byte_dots::KeepInRegister(pairs.raw);
      if ((quad + 1) % std::min(kQuadsAtOnce, num_quads) != 0) return;
      total.raw = byte_dots::AddWidened(pairs.raw, total.raw);
      byte_dots::KeepInRegister(total.raw);
    }

    IntVec total;
    Pairs16 pairs;
  };
};

#endif

constexpr bool HasWideLevels(CodeType code) {
  return code == CodeType::kInt8 || code == CodeType::kTable4;
}

// How much more than its level each byte from LoadLevels is.
constexpr int ByteBias(const QuantFormat& format, bool signed_weights) {
  const int bias = format.code == CodeType::kTable4 ? 128 : CodeBias(format);
  return signed_weights && HasWideLevels(format.code) ? bias - 128 : bias;
}

template <typename Unit, CodeType kCode>
HWY_INLINE WordVec LoadLevels(const uint32_t* run, int quad, int half) {
  const WordVec codes = LoadQuad<BitsOf(kCode)>(run, quad, half);
  if constexpr (kCode == CodeType::kTable4) {
    return LookUpLevels(codes, Unit::kSignedWeights ? 0 : 128);
  } else if constexpr (kCode == CodeType::kInt8 && Unit::kSignedWeights) {
    return codes ^ hn::Set(Words(), 0x80U * kEachByte);
  } else {
    return codes;
  }
}

// The height of a tile on AMX, and so the most of any tile.
inline constexpr int kTallRows = 16;

// Some rows times one panel, over a slab of inputs.
struct IntegerProduct {
  // Moves on to the next rows. `x` is right only if their tile has the same height.
  void Skip(int num_tiles, int height) {
    x += x_row_bytes * num_tiles * height;
    out += out_stride * num_tiles * height;
    ahead += ahead_per_quad * kRunQuads * num_runs * num_tiles;
  }

  const std::byte* x;     // The tile's RoundedGroups for this slab.
  ptrdiff_t x_row_bytes;  // The size of one row's groups for all slabs.
  const uint32_t* codes;
  int num_runs;
  const float* scales;
  const float* offsets;  // Null if there are none.
  float* out;
  ptrdiff_t out_stride;
  bool add;
  const std::byte* ahead;  // Codes to fetch into cache meanwhile, a little with each quad.
  ptrdiff_t ahead_per_quad;
};

template <typename Group>
HWY_INLINE Vec AddScaled(IntVec products, Vec weight_scales, const Group& group, Vec sums) {
  return hn::MulAdd(hn::ConvertTo(Floats(), products) * weight_scales, Splat(group.scale), sums);
}

// Subtracts what the offsets give, and writes the sums.
template <typename Group, int kRows>
HWY_INLINE void FinishTile(const IntegerProduct& product, const Group* x, int num_groups,
                           int x_stride, float* out, Tile<kRows, 2, FloatUnit>& tile) {
  const float* offsets = product.offsets;
  for (int group = 0; offsets != nullptr && group < num_groups; ++group, x += x_stride) {
    const Vec low = Load(RowOf(offsets, group, kPanelWidth));
    const Vec high = Load(RowOf(offsets, group, kPanelWidth) + kLanes);
    CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
      tile.sums[r][0] = hn::NegMulAdd(low, Splat(x[r].sum), tile.sums[r][0]);
      tile.sums[r][1] = hn::NegMulAdd(high, Splat(x[r].sum), tile.sums[r][1]);
    }
  }
  tile.Write(out, product.out_stride, product.add);
}

template <typename Unit, CodeType kCode, int kRows>
HWY_NOINLINE void MultiplyIntegerTile(const IntegerProduct& product) {
  constexpr int kGroupQuads = GroupSizeOf(kCode) / kQuadInputs;
  constexpr int kRunGroups = kRunQuads / kGroupQuads;
  using Group = RoundedGroup<GroupSizeOf(kCode)>;
  const auto* const first_group = reinterpret_cast<const Group*>(product.x);
  const Group* x = first_group;
  const float* scales = product.scales;
  const std::byte* ahead = product.ahead;
  const ptrdiff_t ahead_per_quad = product.ahead_per_quad;
  Tile<kRows, 2, FloatUnit> tile;
  tile.Clear();
  const uint32_t* const end = RowOf(product.codes, product.num_runs, RunWords(BitsOf(kCode)));
  for (const uint32_t* run = product.codes; run != end; run += RunWords(BitsOf(kCode))) {
    CISTERN_UNROLL for (int group = 0; group < kRunGroups; ++group) {
      typename Unit::template Sums<HasWideLevels(kCode) ? 8 : BitsOf(kCode)> sums[kRows][2];
      CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
        for (auto& half : sums[r]) half.Start(hn::Set(Ints(), x[r].start));
      }
      CISTERN_UNROLL for (int quad = 0; quad < kGroupQuads; ++quad) {
        if constexpr (kLanes * BitsOf(kCode) > 64) PrefetchToL2(ahead + 64);
        PrefetchToL2(ahead);
        ahead += ahead_per_quad;
        const WordVec low = LoadLevels<Unit, kCode>(run, (group * kGroupQuads) + quad, 0);
        const WordVec high = LoadLevels<Unit, kCode>(run, (group * kGroupQuads) + quad, 1);
        CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
          const WordVec inputs = hn::Set(Words(), x[r].quads[quad]);
          sums[r][0].Add(low, inputs, quad, kGroupQuads);
          sums[r][1].Add(high, inputs, quad, kGroupQuads);
        }
      }
      CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
        tile.sums[r][0] = AddScaled(sums[r][0].total, Load(scales), x[r], tile.sums[r][0]);
        tile.sums[r][1] = AddScaled(sums[r][1].total, Load(scales + kLanes), x[r], tile.sums[r][1]);
      }
      x += kRows;
      scales += kPanelWidth;
    }
  }
  FinishTile(product, first_group, product.num_runs * kRunGroups, kRows, product.out, tile);
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
