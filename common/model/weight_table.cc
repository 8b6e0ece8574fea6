#include "common/model/weight_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/model/buffer_sizes.h"

namespace cistern {
namespace {

using enum WeightRole;
using Parts = std::vector<WeightPart>;

WeightPart Whole(std::string_view module, int rows, ShardUnit unit = ShardUnit::kNone) {
  return {.name = std::string(module), .rows = rows, .tensor_rows = rows, .shard_unit = unit};
}

// Puts parts that have one name into one tensor, which has a share of each in turn, `num_groups`
// times over.
Parts StackedIfNamesakes(const Parts& parts, int num_groups = 1) {
  if (parts.front().name != parts.back().name) return parts;
  int tensor_rows = 0;
  for (const WeightPart& part : parts) tensor_rows += part.rows;

  Parts shares;
  int first_in_group = 0;
  for (WeightPart share : parts) {
    share.rows /= num_groups;
    share.tensor_rows = tensor_rows;
    for (int group = 0; group < num_groups; ++group) {
      share.first_tensor_row = (group * (tensor_rows / num_groups)) + first_in_group;
      share.first_in_unit = group * share.rows;
      shares.push_back(share);
    }
    first_in_group += share.rows;
  }
  return shares;
}

class TableBuilder {
 public:
  TableBuilder(const ModelSpec& spec, const TensorScheme& scheme) : spec_(spec), scheme_(scheme) {}

  std::vector<Weight> Build() && {
    AddTable(kEmbedding, Whole(scheme_.embedding, spec_.vocab_size, ShardUnit::kTokens));
    if (spec_.learned_positions) {
      AddTable(kPositions, Whole(scheme_.positions, spec_.max_position_embeddings));
    }
    AddNorm(kFinalNorm, scheme_.final_norm);
    if (!spec_.tied_head)
      AddTable(kHead, Whole(scheme_.head, spec_.vocab_size, ShardUnit::kTokens));

    for (layer_ = 0; layer_ < spec_.num_layers(); ++layer_) {
      prefix_ = fmt::format("{}.{}.", scheme_.layers, layer_);
      AddAttention(spec_.layers[layer_].mixer);
      AddMlp(spec_.layers[layer_].feed_forward);
    }
    return std::move(weights_);
  }

 private:
  void AddAttention(const AttentionSpec& attention) {
    AddNorm(kAttentionNorm, scheme_.attention_norm);
    const Parts qkv = {Whole(scheme_.queries, attention.query_size(), ShardUnit::kQueryHeads),
                       Whole(scheme_.keys, attention.kv_size(), ShardUnit::kKvHeads),
                       Whole(scheme_.values, attention.kv_size(), ShardUnit::kKvHeads)};
    AddLinear(kQkv, StackedIfNamesakes(qkv, scheme_.qkv_by_group ? attention.num_kv_heads : 1),
              spec_.hidden_size, ShardAxis::kRows, attention.qkv_bias);
    if (attention.head_norms) {
      AddScale(kHeadNorms, {Whole(scheme_.query_norm, attention.head_size),
                            Whole(scheme_.key_norm, attention.head_size)});
    }
    AddLinear(kAttentionOut,
              {Whole(scheme_.attention_out, spec_.hidden_size, ShardUnit::kQueryHeads)},
              attention.query_size(), ShardAxis::kCols, attention.out_bias);
    if (attention.out_norm) {
      AddScale(kAttentionOutNorm, {Whole(scheme_.attention_out_norm, spec_.hidden_size)});
    }
  }

  void AddMlp(const MlpSpec& mlp) {
    AddNorm(kMlpNorm, scheme_.mlp_norm);
    const WeightPart gate = Whole(scheme_.gate, mlp.intermediate_size, ShardUnit::kMlpColumns);
    const WeightPart up = Whole(scheme_.up, mlp.intermediate_size, ShardUnit::kMlpColumns);
    AddLinear(kGateUp, mlp.gated ? StackedIfNamesakes({gate, up}) : Parts{up}, spec_.hidden_size,
              ShardAxis::kRows, mlp.bias);
    AddLinear(kDown, {Whole(scheme_.down, spec_.hidden_size, ShardUnit::kMlpColumns)},
              mlp.intermediate_size, ShardAxis::kCols, mlp.bias);
    if (mlp.out_norm) AddScale(kDownNorm, {Whole(scheme_.down_norm, spec_.hidden_size)});
  }

  void AddTable(WeightRole role, const WeightPart& part) {
    const ShardAxis axis =
        part.shard_unit == ShardUnit::kNone ? ShardAxis::kNone : ShardAxis::kRows;
    Add({.role = role, .cols = spec_.hidden_size, .shard_axis = axis, .parts = {part}});
  }

  // Every rank has at least one head and one column of the MLP.
  int ShortestRunOf(ShardUnit unit) const {
    const LayerSpec& layer = spec_.layers[layer_];
    if (unit != ShardUnit::kMlpColumns) return layer.mixer.head_size;
    const MlpSpec& mlp = layer.feed_forward;
    return MlpColumnRun(mlp, std::min(layer.mixer.num_heads, mlp.intermediate_size));
  }

  void AddLinear(WeightRole role, const Parts& parts, int cols, ShardAxis axis, bool has_bias) {
    Add({.role = role,
         .cols = cols,
         .shard_axis = axis,
         .col_run = axis == ShardAxis::kCols ? ShortestRunOf(parts.front().shard_unit) : 0,
         .transposed = scheme_.transposed,
         .parts = parts});
    if (!has_bias) return;
    const ShardAxis bias_axis = axis == ShardAxis::kRows ? axis : ShardAxis::kNone;
    Add({.role = role, .kind = WeightKind::kBias, .shard_axis = bias_axis, .parts = parts});
  }

  void AddNorm(WeightRole role, std::string_view module) {
    const Parts parts = {Whole(module, spec_.hidden_size)};
    AddScale(role, parts);
    if (spec_.norm == NormKind::kLayer) {
      Add({.role = role, .kind = WeightKind::kShift, .parts = parts});
    }
  }

  void AddScale(WeightRole role, const Parts& parts) {
    Add({.role = role,
         .kind = WeightKind::kScale,
         .stored_minus_one = scheme_.norms_stored_minus_one,
         .parts = parts});
  }

  void Add(Weight weight) {
    const bool is_added = weight.kind == WeightKind::kBias || weight.kind == WeightKind::kShift;
    weight.layer = layer_;
    for (WeightPart& part : weight.parts) {
      part.name = prefix_ + part.name + (is_added ? ".bias" : ".weight");
      part.first_row = weight.rows;
      part.row_stride = weight.transposed ? 1 : weight.cols;
      part.col_stride = weight.transposed ? part.tensor_rows : 1;
      weight.rows += part.rows;
    }
    weights_.push_back(std::move(weight));
  }

  const ModelSpec& spec_;
  const TensorScheme& scheme_;
  int layer_ = 0;
  std::string prefix_;
  std::vector<Weight> weights_;
};

}  // namespace

// Matmuls are fastest on round widths, so the columns go in the largest runs that go round.
int MlpColumnRun(const MlpSpec& mlp, int num_ranks) {
  int run = std::gcd(mlp.intermediate_size, kMatrixRowAlignment);
  while (mlp.intermediate_size / run < num_ranks) run /= 2;
  return run;
}

std::vector<Weight> ListWeights(const ModelSpec& spec, const TensorScheme& scheme) {
  return TableBuilder(spec, scheme).Build();
}

}  // namespace cistern
