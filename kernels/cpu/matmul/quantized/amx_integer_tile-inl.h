// A tile of sixteen rows on AMX. The unit sums one group at a time, as each has its own scales, and
// vector code scales those sums while the unit works on the next group. The bits are those of
// MultiplyIntegerTile.
#if defined(CISTERN_KERNELS_CPU_AMX_INTEGER_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_AMX_INTEGER_TILE_INL_H_
#undef CISTERN_KERNELS_CPU_AMX_INTEGER_TILE_INL_H_
#else
#define CISTERN_KERNELS_CPU_AMX_INTEGER_TILE_INL_H_
#endif

#include <array>

#include "kernels/cpu/amx_tiles.h"
#include "kernels/cpu/matmul/quantized/integer_tiles-inl.h"

#if HWY_TARGET == HWY_AVX3

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

// `levels` has the product's codes as bytes, in the layout of 8-bit codes.
template <int kGroupSize>
HWY_NOINLINE void MultiplyOnAmx(const IntegerProduct& product, const uint32_t* levels) {
  using Group = RoundedGroup<kGroupSize>;
  constexpr int kRows = kTallRows;
  constexpr int kGroupQuads = kGroupSize / kQuadInputs;
  constexpr ptrdiff_t kRowBytes = kPanelWidth * sizeof(uint32_t);
  const auto* x = reinterpret_cast<const Group*>(product.x);
  const int num_groups = product.num_runs * (kQuantRun / kGroupSize);
  const std::byte* ahead = product.ahead;

  alignas(64) std::array<std::array<int32_t, size_t{kRows} * kPanelWidth>, 2> products;
  const auto multiply = [&](int group) HWY_ATTR {
    const uint32_t* weights = RowOf(levels, ptrdiff_t{group} * kGroupQuads, kPanelWidth);
    amx::Load<2>(RowOf(x, group, kRows), sizeof(Group));
    amx::Load<3>(weights, kRowBytes);
    amx::Load<4>(weights + kLanes, kRowBytes);
    amx::Clear<0>();
    amx::Clear<1>();
    amx::AddByteProduct<0, 2, 3>();
    amx::AddByteProduct<1, 2, 4>();
    amx::Store<0>(products[group % 2].data(), kRowBytes);
    amx::Store<1>(products[group % 2].data() + kLanes, kRowBytes);
  };

  alignas(64) std::array<float, size_t{kRows} * kPanelWidth> sums{};
  multiply(0);
  for (int group = 0; group < num_groups; ++group) {
    if (group + 1 < num_groups) multiply(group + 1);
    CISTERN_UNROLL for (int quad = 0; quad < kGroupQuads; ++quad, ahead += product.ahead_per_quad) {
      PrefetchToL2(ahead);
      PrefetchToL2(ahead + 64);
    }
    const float* scales = RowOf(product.scales, group, kPanelWidth);
    const Vec halves[2] = {Load(scales), Load(scales + kLanes)};
    CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
      const Group& row = RowOf(x, group, kRows)[r];
      CISTERN_UNROLL for (int half = 0; half < 2; ++half) {
        const int at = (r * kPanelWidth) + (half * kLanes);
        const IntVec total =
            hn::LoadU(Ints(), &products[group % 2][at]) + hn::Set(Ints(), row.start);
        Store(AddScaled(total, halves[half], row, Load(&sums[at])), &sums[at]);
      }
    }
  }
  for (int r = 0; r < kRows; r += kMaxTileRows) {
    Tile<kMaxTileRows, 2, FloatUnit> tile;
    tile.Read(RowOf(sums.data(), r, kPanelWidth), kPanelWidth);
    FinishTile(product, x + r, num_groups, kRows, RowOf(product.out, r, product.out_stride), tile);
  }
}

// Consecutive tiles of rows times one slab.
template <CodeType kCode>
void MultiplyTallTiles(IntegerProduct product, int num_tiles) {
  alignas(64) std::array<uint32_t, size_t{kSlabInputs} / kQuantRun * RunWords(8)> unpacked;
  if constexpr (kCode != CodeType::kInt8) {
    uint32_t* to = unpacked.data();
    for (int run = 0; run < product.num_runs; ++run) {
      const uint32_t* from = RowOf(product.codes, run, RunWords(BitsOf(kCode)));
      CISTERN_UNROLL for (int i = 0; i < 2 * kRunQuads; ++i, to += kLanes) {
        hn::StoreU(LoadLevels<DotUnit, kCode>(from, i / 2, i % 2), Words(), to);
      }
    }
  }
  // Tiles 0 and 1 are the sums for the two halves of a panel, 2 is the activations, and 3 and 4 are
  // the halves' weights.
  constexpr int kQuads = GroupSizeOf(kCode) / kQuadInputs;
  const amx::TileShapes shapes({kTallRows, kTallRows, kTallRows, kQuads, kQuads, 0, 0, 0},
                               {kLanes, kLanes, kQuads, kLanes, kLanes, kLanes, kLanes, kLanes});
  for (int tile = 0; tile < num_tiles; ++tile, product.Skip(1, kTallRows)) {
    MultiplyOnAmx<GroupSizeOf(kCode)>(product,
                                      kCode == CodeType::kInt8 ? product.codes : unpacked.data());
  }
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
