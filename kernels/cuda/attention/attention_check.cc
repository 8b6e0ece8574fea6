#include "kernels/cuda/attention/attention_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "common/model/region.h"
#include "kernels/cuda/calls.h"
#include "kernels/cuda/number_types.h"
#include "kernels/kv_codes.h"

namespace cistern::cuda {
namespace {

constexpr int kNumHeads = 3;  // Over one KV head.
constexpr std::array<float, kNumHeads> kSlopes = {0.5F, 0.125F, 0};
constexpr int kWindow = 33;  // Longer than a portable tile, and leaves a first piece empty.
constexpr int kMaxPartials = 6;

// The position of the long contexts. Each half of Hopper's goes twice round that kernel's ring.
int LongPosition(AttentionKernels kernels) {
  return kernels == AttentionKernels::kHopper ? 2000 : 260;
}

// These cut a context of that length in two, on any GPU.
CutRules RulesToHalve(int length) {
  const KernelFit fit = {
      .tile_tokens = 32, .min_piece_tokens = length / 2, .resident_blocks = 1000, .max_waves = 1};
  return {.max_partials = kMaxPartials, .decode = fit, .prefill = fit};
}

// Values are under 1, where bf16 rounds by up to 2^-9: in the weights, and in each result.
constexpr float kTolerance = 0x1p-7F;

// Fills a pool of one head, laid out as in device/kv_codes.cuh, with elements between -1 and 1.
void FillWithCodes(KvFormat format, int head_size, std::minstd_rand& random,
                   std::span<uint8_t> pool) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::uniform_real_distribution<float> bound(0.25F, 0.99F);
  for (uint8_t* next = pool.data(); next != pool.data() + pool.size();) {
    next = std::generate_n(next, 2 * kBlockSize * head_size, [&] {
      return format == KvFormat::kFp8 ? Fp8Code(448 * uniform(random))
                                      : Int8Code(127 * uniform(random));
    });
    for (int row = 0; row < 2 * kBlockSize; ++row, next += sizeof(CodeScale)) {
      const float least = -bound(random);
      const CodeScale scale = CodeScale::For(format, least, bound(random));
      std::memcpy(next, &scale, sizeof(scale));
    }
  }
}

template <typename T>
absl::StatusOr<bool> Agree(cudaStream_t stream, AttentionKernels kernels, DType dtype,
                           KvFormat kv_format, int head_size, bool by_distance,
                           const Mirror& scratch) {
  const int position = LongPosition(kernels);
  const int num_blocks = BlocksFor(position + 2);
  std::minstd_rand random(1);
  std::vector<BlockId> blocks(num_blocks);
  for (int i = 0; i < num_blocks; ++i) blocks[i] = BlockId(i);
  std::ranges::shuffle(blocks, random);
  // A chunk across five warps, a chunk and a single row in pieces, and a row that is not cut.
  const std::array<BatchSequence, 4> batch = {{{0, 22, 15, blocks.data()},
                                               {22, 2, position, blocks.data()},
                                               {24, 1, position + 1, blocks.data()},
                                               {25, 1, 5, blocks.data()}}};
  constexpr int kRows = 27;  // The last is padding.

  const int qkv_cols = (kNumHeads + 2) * head_size;
  const int out_cols = kNumHeads * head_size;
  RegionCursor cursor;
  const Region step = cursor.Take(4 * kKiB);
  const Region qkv = cursor.Take(int64_t{kRows} * qkv_cols, sizeof(T));
  const Region slopes = cursor.Take(kNumHeads, sizeof(float));
  const Region pool =
      cursor.Take(int64_t{num_blocks} * 2 * kBlockSize, HeadBytes(kv_format, head_size));
  const Region partials =
      cursor.Take(int64_t{kMaxPartials} * kNumHeads * PartialFloats(head_size), sizeof(float));
  const Region fast = cursor.Take(int64_t{kRows} * out_cols, sizeof(T));
  const Region plain = cursor.Take(fast.bytes);

  const StagedStep staged = Stage({.batch = batch}, {.rows = kRows}, RulesToHalve(position),
                                  {step.In(scratch.host), scratch.device}, {});
  std::uniform_real_distribution<float> uniform(-1, 1);
  const auto number = [&] { return T(uniform(random)); };
  std::ranges::generate(qkv.In<T>(scratch.host), number);
  if (HasCodes(kv_format)) {
    FillWithCodes(kv_format, head_size, random, pool.In<uint8_t>(scratch.host));
  } else {
    std::ranges::generate(pool.In<T>(scratch.host), number);
  }
  std::ranges::copy(kSlopes, slopes.In<float>(scratch.host).begin());
  RETURN_IF_ERROR(Upload(stream, scratch.host.data(), scratch.device, pool.end()));

  // At this scale a few tokens get most of the weight, so a wrong score shows.
  AttentionArgs args = {.plan = staged.plan,
                        .qkv = {scratch.device + qkv.offset, dtype, kRows, qkv_cols},
                        .kv = {scratch.device + pool.offset, kv_format, 1, head_size},
                        .rules = {.scale = 6 / std::sqrt(static_cast<float>(head_size))},
                        .partials = reinterpret_cast<float*>(scratch.device + partials.offset),
                        .out = {scratch.device + fast.offset, dtype, kRows, out_cols}};
  if (by_distance) {
    args.rules.window = kWindow;
    args.rules.slopes = {reinterpret_cast<float*>(scratch.device + slopes.offset), kNumHeads};
  }
  Attention(stream, kernels, args);
  args.out.data = scratch.device + plain.offset;
  Attention(stream, AttentionKernels::kPlain, args);
  RETURN_IF_ERROR(Check(cudaGetLastError(), "launching attention"));
  for (const Region& out : {fast, plain}) {
    RETURN_IF_ERROR(
        Download(stream, scratch.device + out.offset, &scratch.host[out.offset], out.bytes));
  }
  RETURN_IF_ERROR(Wait(stream));
  return std::ranges::equal(fast.In<T>(scratch.host), plain.In<T>(scratch.host),
                            [](float a, float b) { return std::abs(a - b) <= kTolerance; });
}

}  // namespace

AttentionKernels BestAttentionFor(const Gpu& gpu, KvFormat kv_format) {
  return gpu.is_hopper() && !HasCodes(kv_format) ? AttentionKernels::kHopper
                                                 : AttentionKernels::kPortable;
}

absl::StatusOr<AttentionKernels> ChooseAttention(cudaStream_t stream, AttentionKernels best,
                                                 DType dtype, KvFormat kv_format,
                                                 const ModelSpec& spec, const Mirror& scratch) {
  const auto agree = With16BitType(dtype, []<typename T>(T) { return &Agree<T>; });
  const int head_size = spec.layers.front().mixer.head_size;
  const bool has_windows =
      std::ranges::count(spec.layers, CacheGroup::kWindow, &LayerSpec::cache_group) > 0;
  for (const AttentionKernels kernels : {AttentionKernels::kHopper, AttentionKernels::kPortable}) {
    if (kernels < best) continue;
    RETURN_IF_ERROR(
        Check(PrepareAttention(kernels, dtype, kv_format), "preparing the attention kernels"));
    const auto check = std::bind_front(agree, stream, kernels, dtype, kv_format, head_size);
    absl::StatusOr<bool> agreed = check(/*by_distance=*/false, scratch);
    if (agreed.value_or(false) && (has_windows || !spec.alibi_slopes.empty())) {
      agreed = check(/*by_distance=*/true, scratch);
    }
    RETURN_IF_ERROR(agreed.status());
    if (*agreed) return kernels;
  }
  return AttentionKernels::kPlain;
}

}  // namespace cistern::cuda
