// The table of a model's weights, which the memory plan, the loader and the sharding all walk.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/model_spec.h"
#include "common/storage_format.h"

namespace cistern {

// What the decoder does with a weight.
enum class WeightRole : uint8_t {
  kEmbedding,
  kPositions,
  kAttentionNorm,
  kQkv,
  kHeadNorms,
  kAttentionOut,
  kAttentionOutNorm,
  kMlpNorm,
  kGateUp,
  kDown,
  kDownNorm,
  kFinalNorm,
  kHead,
};

// A matrix keeps its format and is packed by the back end. The others are vectors of f32: a
// matrix's bias, and a norm's scale and shift.
enum class WeightKind : uint8_t { kMatrix, kBias, kScale, kShift };

// The dimension of each part that tensor parallelism divides among ranks.
enum class ShardAxis : uint8_t { kNone, kRows, kCols };

// What that dimension counts, which decides where it may be cut.
enum class ShardUnit : uint8_t { kNone, kTokens, kQueryHeads, kKvHeads, kMlpColumns };

class QuantizedTensor;

// Some consecutive rows of a tensor of the checkpoint: rows [first_row, first_row + rows) of a
// weight. Rows and columns are the weight's, even if the tensor is transposed.
struct WeightPart {
  std::string name;
  int rows = 0;
  int first_row = 0;
  int tensor_rows = 0;
  int first_tensor_row = 0;
  ShardUnit shard_unit = ShardUnit::kNone;
  int first_in_unit = 0;  // Its offset in the sharded dimension: among all query rows, say.

  // These two are set in a rank's shard of the model.
  int first_tensor_col = 0;  // The column of the tensor at which the shard starts.
  bool is_copy = false;      // An earlier rank holds the same numbers.

  // The distance, in elements, from one row or one column of the tensor to the next.
  int row_stride = 1;
  int col_stride = 1;

  // How it is stored and where it starts, once the checkpoint has been inspected.
  StorageFormat format = StorageFormat::kF32;
  int file = 0;  // An index into ModelLayout::files.
  int64_t offset_bytes = 0;

  // If the format is kQuantized, this finds and unpacks its rows, and the offset is not used.
  std::shared_ptr<const QuantizedTensor> quantized;

  // If not zero, a plain tensor has heads of this many rows, and the two halves of each are
  // interleaved: the rows that RoPE turns together are neighbours, as in GGUF's Llama.
  int interleaved_head_size = 0;

  // The place in the file of a plain element.
  int64_t OffsetOf(int64_t row, int64_t col) const {
    return offset_bytes + BytesOf(format, (row * row_stride) + (col * col_stride));
  }

  friend bool operator==(const WeightPart&, const WeightPart&) = default;
};

// One operand of the decoder. Projections that share an input are fused into one.
struct Weight {
  WeightRole role = WeightRole::kEmbedding;
  WeightKind kind = WeightKind::kMatrix;
  int layer = 0;
  int rows = 0;
  int cols = 1;
  ShardAxis shard_axis = ShardAxis::kNone;
  int col_run = 0;  // If ranks divide its columns, any number of them do so at multiples of this.
  bool transposed = false;        // In the checkpoint.
  bool stored_minus_one = false;  // The loader must add one to each stored number.

  // One that holds all of its parts exactly, or kQuantized if any part is.
  StorageFormat format = StorageFormat::kF32;
  std::vector<WeightPart> parts;

  friend bool operator==(const Weight&, const Weight&) = default;
};

// How a family stores its weights. The defaults are Llama's. Names are those of modules, to which
// ".weight" and ".bias" are added, and those that the spec has no use for are ignored. Where the
// queries, keys and values have one name, they are stacked in one tensor; so too `gate` and `up`.
struct TensorScheme {
  std::string_view embedding = "model.embed_tokens";
  std::string_view positions;
  std::string_view final_norm = "model.norm";
  std::string_view head = "lm_head";

  std::string_view layers = "model.layers";  // With a layer's number, it precedes the rest.
  std::string_view attention_norm = "input_layernorm";
  std::string_view queries = "self_attn.q_proj";
  std::string_view keys = "self_attn.k_proj";
  std::string_view values = "self_attn.v_proj";
  std::string_view query_norm = "self_attn.q_norm";
  std::string_view key_norm = "self_attn.k_norm";
  std::string_view attention_out = "self_attn.o_proj";
  std::string_view attention_out_norm;
  std::string_view mlp_norm = "post_attention_layernorm";
  std::string_view gate = "mlp.gate_proj";
  std::string_view up = "mlp.up_proj";
  std::string_view down = "mlp.down_proj";
  std::string_view down_norm;

  bool qkv_by_group = false;  // The stack repeats for each KV head: its queries, key and value.
  bool transposed = false;    // A layer's matrices have a row for each input.
  bool norms_stored_minus_one = false;
};

// Ranks divide the MLP's columns in runs of this many. More ranks get a run that divides it.
int MlpColumnRun(const MlpSpec& mlp, int num_ranks);

std::vector<Weight> ListWeights(const ModelSpec& spec, const TensorScheme& scheme);

}  // namespace cistern
