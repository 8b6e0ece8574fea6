// Each function's comment gives the fields of a block, in bytes. Scales and minimums are f16. The
// loops have fixed lengths and pointers that cannot overlap, so that the compiler vectorises them.
#include "common/model/gguf/block_types.h"

#include <array>
#include <cstring>

#include "common/stored_number.h"

namespace cistern {
namespace {

using BlockRow = const QuantRow<std::byte>;

constexpr int kLongBlock = 256;
constexpr int kRunsInLongBlock = kLongBlock / kQuantRun;

float HalfAt(const uint8_t* bytes) {
  return stored::Load<stored::F16>(std::as_bytes(std::span(bytes, 2)), 0);
}

// The low halves of the bytes are the first codes, and the high halves are the rest.
template <int kBytes>
void SplitNibbles(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int i = 0; i < kBytes; ++i) {
    codes[i] = bytes[i] & 15U;
    codes[kBytes + i] = bytes[i] >> 4U;
  }
}

// Byte i has the upper bits of code i of several runs, with the first run's lowest.
template <int kBits, int kRun = 0>
void AddUpperBits(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int i = 0; i < kQuantRun; ++i) {
    codes[(kRun * kQuantRun) + i] |= ((bytes[i] >> (kRun * kBits)) & ((1U << kBits) - 1)) << 4U;
  }
  if constexpr ((kRun + 1) * kBits < 8) AddUpperBits<kBits, kRun + 1>(bytes, codes);
}

// For each value of a byte, its eight bits as the fifth bits of eight codes.
constexpr std::array<uint64_t, 256> kFifthBits = [] {
  std::array<uint64_t, 256> table{};
  for (uint64_t byte = 0; byte < table.size(); ++byte) {
    for (unsigned bit = 0; bit < 8; ++bit) table[byte] |= ((byte >> bit) & 1U) << ((8 * bit) + 4);
  }
  return table;
}();

// Bit i of the four bytes belongs to code i.
void AddFifthBits(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (size_t i = 0; i < kQuantRun / 8; ++i) {
    uint64_t eight = 0;
    std::memcpy(&eight, codes + (8 * i), sizeof(eight));
    eight |= kFifthBits[bytes[i]];
    std::memcpy(codes + (8 * i), &eight, sizeof(eight));
  }
}

void AddBiasToSigned(const uint8_t* __restrict levels, uint8_t* __restrict codes) {
  for (int i = 0; i < kQuantRun; ++i) codes[i] = levels[i] ^ 0x80U;
}

// Scale 2, signed levels 32.
void UnpackQ8(const uint8_t* block, size_t index, BlockRow& row) {
  row.scales[index] = HalfAt(block);
  AddBiasToSigned(block + 2, &row.codes[index * kQuantRun]);
}

// Scale 2, perhaps an offset 2, perhaps fifth bits 4, nibbles 16. GGUF adds its offset.
template <int kBits, bool kHasOffset>
void UnpackShortBlock(const uint8_t* block, size_t index, BlockRow& row) {
  row.scales[index] = HalfAt(block);
  if constexpr (kHasOffset) row.minimums[index] = -HalfAt(block + 2);
  const uint8_t* const bits = block + (kHasOffset ? 4 : 2);
  uint8_t* const codes = &row.codes[index * kQuantRun];
  SplitNibbles<kQuantRun / 2>(bits + (kBits == 5 ? 4 : 0), codes);
  if constexpr (kBits == 5) AddFifthBits(bits, codes);
}

// Scale 2, minimum 2, steps 12, perhaps fifth bits 32, nibbles 128.
//
// Steps have six bits. The first four groups' are the low bits of bytes 0 to 3, and their minimums'
// those of bytes 4 to 7. The other groups' have the top bits of those bytes above a nibble of bytes
// 8 to 11.
template <int kBits>
void UnpackKBlock(const uint8_t* block, size_t index, BlockRow& row) {
  row.scales[index] = HalfAt(block);
  row.minimums[index] = HalfAt(block + 2);
  const uint8_t* const packed = block + 4;
  const auto unpack_steps = [packed](const uint8_t* own, unsigned nibble_shift, int8_t* steps) {
    for (int i = 0; i < 4; ++i) {
      steps[i] = static_cast<int8_t>(own[i] & 63U);
      steps[4 + i] =
          static_cast<int8_t>((own[i] >> 6U << 4U) | ((packed[8 + i] >> nibble_shift) & 15U));
    }
  };
  unpack_steps(packed, 0, &row.steps[index * kRunsInLongBlock]);
  unpack_steps(packed + 4, 4, &row.minimum_steps[index * kRunsInLongBlock]);

  const uint8_t* const nibbles = block + (kBits == 5 ? 48 : 16);
  uint8_t* const codes = &row.codes[index * kLongBlock];
  for (size_t i = 0; i < 4; ++i) SplitNibbles<32>(nibbles + (32 * i), codes + (64 * i));
  if constexpr (kBits == 5) AddUpperBits<1>(block + 16, codes);
}

// Nibbles 128, upper bits 64, signed steps 16, scale 2. Each half of the block is packed alone.
void UnpackQ6K(const uint8_t* block, size_t index, BlockRow& row) {
  constexpr size_t kGroups = kLongBlock / GroupSizeOf(CodeType::kInt6);
  for (size_t half = 0; half < 2; ++half) {
    uint8_t* const codes = &row.codes[(index * kLongBlock) + (128 * half)];
    SplitNibbles<64>(block + (64 * half), codes);
    AddUpperBits<2>(block + 128 + (32 * half), codes);
  }
  std::memcpy(&row.steps[index * kGroups], block + 192, kGroups);
  row.scales[index] = HalfAt(block + 208);
}

// Scale 2, the steps' two upper bits 2, the steps' nibbles 4, nibbles 128. Steps have a bias of 32.
void UnpackIq4Xs(const uint8_t* block, size_t index, BlockRow& row) {
  row.scales[index] = HalfAt(block);
  for (size_t run = 0; run < kRunsInLongBlock; ++run) {
    const int upper = (block[2 + (run / 4)] >> (2 * (run % 4))) & 3;
    const int lower = (block[4 + (run / 2)] >> (4 * (run % 2))) & 15;
    const size_t group = (index * kRunsInLongBlock) + run;
    row.steps[group] = static_cast<int8_t>((16 * upper) + lower - 32);
    SplitNibbles<kQuantRun / 2>(block + 8 + (16 * run), &row.codes[group * kQuantRun]);
  }
}

// The row is copied, so that the compiler knows that storing a code cannot change its pointers.
template <auto kUnpackOne>
[[gnu::flatten]] void UnpackEach(std::span<const uint8_t> blocks, size_t block_bytes,
                                 size_t first_span, BlockRow& row) {
  const QuantRow<std::byte> own = row;
  for (size_t at = 0, index = first_span; at < blocks.size(); at += block_bytes, ++index) {
    kUnpackOne(&blocks[at], index, own);
  }
}

constexpr QuantFormat ShortFormat(CodeType code, OffsetType offset = OffsetType::kNone) {
  return {.code = code, .offset = offset};
}

constexpr QuantFormat LongFormat(CodeType code, OffsetType offset = OffsetType::kNone) {
  return {.code = code, .span = kLongBlock, .has_steps = true, .offset = offset};
}

constexpr auto kBlockTypes = std::to_array<GgufBlockType>({
    {"Q8_0", ShortFormat(CodeType::kInt8), UnpackEach<UnpackQ8>},
    {"Q4_0", ShortFormat(CodeType::kInt4), UnpackEach<UnpackShortBlock<4, false>>},
    {"Q4_1", ShortFormat(CodeType::kInt4, OffsetType::kMinimum),
     UnpackEach<UnpackShortBlock<4, true>>},
    {"Q5_0", ShortFormat(CodeType::kInt5), UnpackEach<UnpackShortBlock<5, false>>},
    {"Q5_1", ShortFormat(CodeType::kInt5, OffsetType::kMinimum),
     UnpackEach<UnpackShortBlock<5, true>>},
    {"Q4_K", LongFormat(CodeType::kInt4, OffsetType::kMinimum), UnpackEach<UnpackKBlock<4>>},
    {"Q5_K", LongFormat(CodeType::kInt5, OffsetType::kMinimum), UnpackEach<UnpackKBlock<5>>},
    {"Q6_K", LongFormat(CodeType::kInt6), UnpackEach<UnpackQ6K>},
    {"IQ4_NL", ShortFormat(CodeType::kTable4), UnpackEach<UnpackShortBlock<4, false>>},
    {"IQ4_XS", LongFormat(CodeType::kTable4), UnpackEach<UnpackIq4Xs>},
});

}  // namespace

std::span<const GgufBlockType> GgufBlockTypes() { return kBlockTypes; }

}  // namespace cistern
