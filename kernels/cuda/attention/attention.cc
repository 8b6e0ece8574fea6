#include "kernels/cuda/attention/attention.h"

#include "common/capacity.h"
#include "kernels/cuda/attention/attention_parts.h"

namespace cistern::cuda {
namespace {

bool RunsOnHopper(AttentionKernels kernels, int head_size) {
  return kernels == AttentionKernels::kHopper && HopperTakes(head_size);
}

// Decode is bound by memory bandwidth. Two blocks on a multiprocessor keep that busy, though three
// may fit, and a last wave that is not full costs nothing.
KernelFit DecodeFit(int num_multiprocessors) {
  return {.queries_per_block = kQueriesPerWarp,
          .tile_tokens = kPortableWarps * kBlockSize,
          .min_piece_tokens = 256,
          .resident_blocks = 2 * num_multiprocessors,
          .max_waves = 1};
}

KernelFit PrefillFit(AttentionKernels kernels, int head_size, int num_multiprocessors) {
  const bool hopper = RunsOnHopper(kernels, head_size);
  return {.queries_per_block = hopper ? kHopperQueries : kPortableWarps * kQueriesPerWarp,
          .tile_tokens = hopper ? kHopperTileTokens : kPortableTileTokens,
          .min_piece_tokens = hopper ? 512 : 256,
          .resident_blocks = (hopper ? 1 : 3) * num_multiprocessors,
          .max_waves = 4};
}

}  // namespace

std::string_view NameOf(AttentionKernels kernels, int head_size) {
  if (kernels == AttentionKernels::kPlain) return "plain";
  return RunsOnHopper(kernels, head_size) ? "Hopper" : "portable";
}

cudaError_t PrepareAttention(AttentionKernels kernels, DType dtype, KvFormat format) {
  const cudaError_t error = PreparePortableAttention(dtype, format);
  if (error != cudaSuccess || kernels != AttentionKernels::kHopper) return error;
  return PrepareHopperAttention(dtype);
}

void Attention(cudaStream_t stream, AttentionKernels kernels, const AttentionArgs& args) {
  if (kernels == AttentionKernels::kPlain) {
    PlainAttention(stream, args);
    return;
  }
  const BatchPlan& plan = args.plan;
  const bool hopper = RunsOnHopper(kernels, args.kv.head_size);
  const auto prefill = hopper ? HopperAttention : PortablePrefill;
  // The two kernels add in different orders, so batch invariance needs the same one for both.
  const auto decode = args.batch_invariant ? prefill : PortableDecode;
  if (!plan.prefill.empty()) prefill(stream, args, {plan.prefill, plan.most_prefill_rows});
  if (!plan.decode.empty()) decode(stream, args, {plan.decode});
  if (!plan.cut_rows.empty()) MergePieces(stream, args);
}

CutRules CutRulesFor(AttentionKernels kernels, const AttentionSpec& spec, int num_multiprocessors,
                     int64_t partials_bytes) {
  if (partials_bytes == 0) return {};
  const int64_t row_bytes = int64_t{sizeof(float)} * spec.num_heads * PartialFloats(spec.head_size);
  return {.num_kv_heads = spec.num_kv_heads,
          .group_size = spec.num_heads / spec.num_kv_heads,
          .max_partials = static_cast<int>(partials_bytes / row_bytes),
          .decode = DecodeFit(num_multiprocessors),
          .prefill = PrefillFit(kernels, spec.head_size, num_multiprocessors)};
}

}  // namespace cistern::cuda
