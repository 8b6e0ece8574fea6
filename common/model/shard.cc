#include "common/model/shard.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/model/buffer_sizes.h"

namespace cistern {
namespace {

struct Range {
  Range Times(int factor) const { return {first * factor, count * factor}; }

  int first = 0;
  int count = 0;
};

// Divides `total` evenly. The first parts get one more each, to use up the remainder.
Range PartOf(int total, int part, int num_parts) {
  const int least = total / num_parts;
  const int spare = total % num_parts;
  return {(part * least) + std::min(part, spare), least + (part < spare ? 1 : 0)};
}

// A rank's range of each dimension, in one layer.
struct Slices {
  Range Of(ShardUnit unit) const {
    if (unit == ShardUnit::kTokens) return tokens;
    if (unit == ShardUnit::kMlpColumns) return mlp_columns;
    return (unit == ShardUnit::kQueryHeads ? query_heads : kv_heads).Times(head_size);
  }

  Range tokens;
  Range query_heads;
  Range kv_heads;
  Range mlp_columns;
  int head_size = 0;
  bool kv_head_is_copy = false;  // An earlier rank has it too.
};

void SliceHeads(const AttentionSpec& spec, int rank, int num_ranks, Slices& slices) {
  const int group_size = spec.num_heads / spec.num_kv_heads;
  if (num_ranks <= spec.num_kv_heads) {
    slices.kv_heads = PartOf(spec.num_kv_heads, rank, num_ranks);
    slices.query_heads = slices.kv_heads.Times(group_size);
    return;
  }
  for (int kv_head = 0; kv_head < spec.num_kv_heads; ++kv_head) {
    const Range holders = PartOf(num_ranks, kv_head, spec.num_kv_heads);
    if (rank >= holders.first + holders.count) continue;
    slices.kv_heads = {kv_head, 1};
    slices.kv_head_is_copy = rank != holders.first;
    slices.query_heads = PartOf(group_size, rank - holders.first, holders.count);
    slices.query_heads.first += kv_head * group_size;
    return;
  }
}

Slices SlicesOf(const ModelSpec& spec, const LayerSpec& layer, int rank, int num_ranks) {
  const int share = VocabularyShare(spec.vocab_size, num_ranks);
  Slices slices = {.tokens = {rank * share, std::min(share, spec.vocab_size - (rank * share))},
                   .head_size = layer.mixer.head_size};
  SliceHeads(layer.mixer, rank, num_ranks, slices);

  const MlpSpec& mlp = layer.feed_forward;
  const int run = MlpColumnRun(mlp, num_ranks);
  slices.mlp_columns = PartOf(mlp.intermediate_size / run, rank, num_ranks).Times(run);
  return slices;
}

// Drops the parts that are wholly other ranks'.
void SliceRows(const Slices& slices, Weight& weight) {
  weight.rows = 0;
  for (WeightPart& part : weight.parts) {
    const Range own = slices.Of(part.shard_unit);
    const int skipped = std::max(0, own.first - part.first_in_unit);
    part.rows =
        std::max(0, std::min(part.rows, own.first + own.count - part.first_in_unit) - skipped);
    if (part.quantized == nullptr) part.offset_bytes = part.OffsetOf(skipped, 0);
    part.first_tensor_row += skipped;
    part.is_copy = part.shard_unit == ShardUnit::kKvHeads && slices.kv_head_is_copy;
    part.first_row = weight.rows;
    weight.rows += part.rows;
  }
  std::erase_if(weight.parts, [](const WeightPart& part) { return part.rows == 0; });
}

absl::Status SliceColumns(const Slices& slices, Weight& weight) {
  for (WeightPart& part : weight.parts) {
    const Range own = slices.Of(part.shard_unit);
    if (part.quantized == nullptr) {
      part.offset_bytes = part.OffsetOf(0, own.first);
    } else if (own.first % kQuantRun != 0 || own.count % kQuantRun != 0) {
      return Invalid(
          "tensor {} is quantised, and these ranks cannot divide it in runs of {} columns",
          part.name, kQuantRun);
    } else {
      part.is_copy = own.first != 0;  // Every rank reads and hashes its whole rows.
    }
    part.first_tensor_col = own.first;
    weight.cols = own.count;
  }
  return absl::OkStatus();
}

absl::Status CheckDivides(const ModelSpec& spec, int num_ranks) {
  const auto too_few = [num_ranks](int count, std::string_view what) {
    return Invalid("the model's {} {} are too few for {} ranks", count, what, num_ranks);
  };
  for (const LayerSpec& layer : spec.layers) {
    const int num_columns = layer.feed_forward.intermediate_size;
    if (num_ranks > layer.mixer.num_heads) return too_few(layer.mixer.num_heads, "attention heads");
    if (num_ranks > num_columns) return too_few(num_columns, "MLP columns");
  }
  if ((num_ranks - 1) * VocabularyShare(spec.vocab_size, num_ranks) >= spec.vocab_size) {
    return too_few(spec.vocab_size, "tokens");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelLayout> ShardOf(const ModelLayout& model, int rank, int num_ranks) {
  if (rank < 0 || rank >= num_ranks) return Invalid("there is no rank {} of {}", rank, num_ranks);
  if (num_ranks == 1) return model;
  RETURN_IF_ERROR(CheckDivides(model.spec, num_ranks));

  ModelLayout shard = {.spec = model.spec, .files = model.files};
  std::vector<Slices> slices;  // By layer. A weight outside the layers uses the first's tokens.
  for (LayerSpec& layer : shard.spec.layers) {
    const Slices& own = slices.emplace_back(SlicesOf(model.spec, layer, rank, num_ranks));
    layer.mixer.num_heads = own.query_heads.count;
    layer.mixer.num_kv_heads = own.kv_heads.count;
    layer.feed_forward.intermediate_size = own.mlp_columns.count;
  }
  if (!model.spec.alibi_slopes.empty()) {
    const Range heads = slices.front().query_heads;
    const auto first = model.spec.alibi_slopes.begin() + heads.first;
    shard.spec.alibi_slopes.assign(first, first + heads.count);
  }
  for (Weight weight : model.weights) {
    if (weight.shard_axis == ShardAxis::kRows) {
      SliceRows(slices[weight.layer], weight);
    } else if (weight.shard_axis == ShardAxis::kCols) {
      RETURN_IF_ERROR(SliceColumns(slices[weight.layer], weight));
    } else if (rank != 0) {
      if (weight.kind == WeightKind::kBias) continue;
      for (WeightPart& part : weight.parts) part.is_copy = true;
    }
    if (weight.parts.front().shard_unit == ShardUnit::kTokens) {
      weight.rows = VocabularyShare(model.spec.vocab_size, num_ranks);
    }
    shard.weights.push_back(std::move(weight));
  }
  return shard;
}

int VocabularyShare(int vocab_size, int num_ranks) {
  return num_ranks == 1 ? vocab_size : RoundUp(CeilDiv(vocab_size, num_ranks), kMatrixRowAlignment);
}

}  // namespace cistern
