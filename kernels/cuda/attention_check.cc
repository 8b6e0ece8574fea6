#include "kernels/cuda/attention_check.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "common/model/region.h"
#include "kernels/cuda/calls.h"
#include "kernels/cuda/launch.h"

namespace cistern::cuda {
namespace {

constexpr int kNumHeads = 3;  // Over one KV head.
constexpr std::array<float, kNumHeads> kSlopes = {0.5F, 0.125F, 0};
constexpr int kWindow = 33;  // Longer than a tile, and cuts into the first of two pieces.
constexpr int kNumBlocks = 17;
constexpr Capacity kCapacity = {.max_model_len = kNumBlocks * kBlockSize,
                                .max_num_batched_tokens = 16};

// Values are under 1, where bf16 rounds by up to 2^-9: in the weights, and in each result.
constexpr float kTolerance = 0x1p-7F;

template <typename T>
absl::StatusOr<bool> Agree(cudaStream_t stream, DType dtype, int head_size, bool by_distance,
                           const Mirror& room) {
  std::array<BlockId, kNumBlocks> blocks;
  for (int i = 0; i < kNumBlocks; ++i) blocks[i] = BlockId(((i * 4) + 2) % kNumBlocks);
  // A chunk across two tiles and two warps, a context in two pieces, and a whole one.
  const std::array<BatchSequence, 3> batch = {
      {{0, 7, 29, blocks.data()}, {7, 1, 261, blocks.data()}, {8, 1, 5, blocks.data()}}};
  constexpr int kRows = 10;  // The last is padding.

  const int qkv_cols = (kNumHeads + 2) * head_size;
  const int out_cols = kNumHeads * head_size;
  RegionCursor cursor;
  const Region step = cursor.Take(4 * kKiB);
  const Region qkv = cursor.Take(int64_t{kRows} * qkv_cols, sizeof(T));
  const Region slopes = cursor.Take(kNumHeads, sizeof(float));
  const Region pool = cursor.Take(int64_t{kNumBlocks} * 2 * kBlockSize * head_size, sizeof(T));
  const Region partials = cursor.Take(int64_t{2} * kNumHeads * (head_size + 4), sizeof(float));
  const Region fast = cursor.Take(int64_t{kRows} * out_cols, sizeof(T));
  const Region plain = cursor.Take(fast.bytes);

  const StagedStep staged =
      Stage({.batch = batch}, {.rows = kRows}, kCapacity, {step.In(room.host), room.device}, {});
  std::minstd_rand random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (const Region& region : {qkv, pool}) {
    std::ranges::generate(region.In<T>(room.host), [&] { return T(uniform(random)); });
  }
  std::ranges::copy(kSlopes, slopes.In<float>(room.host).begin());
  RETURN_IF_ERROR(Upload(stream, room.host.data(), room.device, pool.end()));

  // At this scale a few tokens get most of the weight, so a wrong score shows.
  AttentionArgs args = {.plan = staged.plan,
                        .qkv = {room.device + qkv.offset, dtype, kRows, qkv_cols},
                        .kv = {room.device + pool.offset, dtype, 1, head_size},
                        .rules = {.scale = 6 / std::sqrt(static_cast<float>(head_size))},
                        .partials = reinterpret_cast<float*>(room.device + partials.offset),
                        .out = {room.device + fast.offset, dtype, kRows, out_cols}};
  if (by_distance) {
    args.rules.window = kWindow;
    args.rules.slopes = {reinterpret_cast<float*>(room.device + slopes.offset), kNumHeads};
  }
  Attention(stream, args);
  args.out.data = room.device + plain.offset;
  PlainAttention(stream, args);
  RETURN_IF_ERROR(Check(cudaGetLastError(), "launching attention"));
  for (const Region& out : {fast, plain}) {
    RETURN_IF_ERROR(Download(stream, room.device + out.offset, &room.host[out.offset], out.bytes));
  }
  RETURN_IF_ERROR(Wait(stream));
  return std::ranges::equal(fast.In<T>(room.host), plain.In<T>(room.host),
                            [](float a, float b) { return std::abs(a - b) <= kTolerance; });
}

}  // namespace

absl::StatusOr<bool> AttentionKernelsAgree(cudaStream_t stream, DType dtype, const ModelSpec& spec,
                                           const Mirror& room) {
  const auto agree = dtype == DType::kF16 ? Agree<__half> : Agree<__nv_bfloat16>;
  ASSIGN_OR_RETURN(const bool agreed,
                   agree(stream, dtype, spec.head_size, /*by_distance=*/false, room));
  if (!agreed || (spec.windows.empty() && spec.alibi_slopes.empty())) return agreed;
  return agree(stream, dtype, spec.head_size, /*by_distance=*/true, room);
}

}  // namespace cistern::cuda
