#include "worker/model/weight_loader.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "common/model/input_file.h"
#include "common/model/memory/device_needs.h"
#include "common/model/memory/worker_memory.h"
#include "common/model/part_reader.h"
#include "worker/model/convert.h"
#include "worker/model/mlp_balance.h"
#include "worker/model/part_loader.h"

namespace cistern {
namespace {

Matrix MatrixOf(const Band& band, std::span<std::byte> place) {
  const std::span<const int> order = band.input_order.In<int>(place);
  return {.data = band.matrix.In(place).data(),
          .format = band.format,
          .rows = band.rows,
          .cols = band.cols,
          .quant = band.quant,
          .input_order = order.empty() ? nullptr : order.data(),
          .first_output = band.first_row};
}

std::span<float> FloatsAt(std::span<std::byte> place) {
  return {reinterpret_cast<float*>(place.data()), place.size() / sizeof(float)};
}

// Points the member of `weights` that has this weight's role at `place`, or at a matrix's bands.
void Bind(const ModelSpec& spec, const Weight& weight, std::span<std::byte> place,
          const std::vector<Matrix>& bands, ModelWeights& weights) {
  LayerWeights& layer = weights.layers[weight.layer];
  const auto bind_linear = [&](Linear& linear) {
    if (weight.kind == WeightKind::kBias) {
      linear.bias = FloatsAt(place);
    } else {
      linear.bands = bands;
    }
  };
  const auto bind_norm = [&](Norm& norm) {
    norm.kind = spec.norm;
    norm.epsilon = spec.norm_epsilon;
    (weight.kind == WeightKind::kShift ? norm.shift : norm.scale) = FloatsAt(place);
  };
  // clang-format off
  switch (weight.role) {
    case WeightRole::kEmbedding:        weights.embedding = bands.front(); break;
    case WeightRole::kPositions:        weights.positions = bands.front(); break;
    case WeightRole::kAttentionNorm:    bind_norm(layer.attention_norm); break;
    case WeightRole::kQkv:              bind_linear(layer.qkv); break;
    case WeightRole::kHeadNorms:        layer.head_norms = FloatsAt(place); break;
    case WeightRole::kAttentionOut:     bind_linear(layer.attention_out); break;
    case WeightRole::kAttentionOutNorm: layer.attention_out_norm = FloatsAt(place); break;
    case WeightRole::kMlpNorm:          bind_norm(layer.mlp_norm); break;
    case WeightRole::kGateUp:           bind_linear(layer.gate_up); break;
    case WeightRole::kDown:             bind_linear(layer.down); break;
    case WeightRole::kDownNorm:         layer.down_norm = FloatsAt(place); break;
    case WeightRole::kFinalNorm:        bind_norm(weights.final_norm); break;
    case WeightRole::kHead:             weights.head = bands.front(); break;
  }
  // clang-format on
}

// Where a weight goes, and the host memory that it passes through.
struct Route {
  std::span<std::byte> buffer;
  std::span<std::byte> place;
  std::span<float> row_factors;  // Empty unless its rows are to count as if their length were 1.
};

// The reciprocal of each row's length.
std::vector<float> RowFactors(const Matrix& matrix, std::span<const std::byte> rows) {
  constexpr double kShortest = 1e-12;  // As in PyTorch's `normalize`.
  const size_t row_bytes = UnpackedRowBytes(matrix);
  const bool is_plain = matrix.format != StorageFormat::kQuantized;
  std::vector<float> values(is_plain ? 0 : matrix.cols);
  std::vector<float> factors(rows.size() / row_bytes);
  for (size_t i = 0; i < factors.size(); ++i) {
    const std::span<const std::byte> row = rows.subspan(i * row_bytes, row_bytes);
    if (!is_plain) Dequantize(row, matrix.quant, values);
    const double squares =
        is_plain ? SumOfSquares(matrix.format, row)
                 : SumOfSquares(StorageFormat::kF32, std::as_bytes(std::span(values)));
    factors[i] = static_cast<float>(1 / std::max(std::sqrt(squares), kShortest));
  }
  return factors;
}

absl::Status LoadVector(const Weight& weight, const Route& route, PartLoader& loader,
                        Backend& backend) {
  for (const WeightPart& part : weight.parts) {
    const auto store = [&](int first_row, std::span<std::byte> numbers) {
      if (weight.stored_minus_one) {
        for (float& number : FloatsAt(numbers)) ++number;
      }
      return backend.Store(numbers, &route.place[(part.first_row + first_row) * sizeof(float)]);
    };
    RETURN_IF_ERROR(loader.Load(weight, part, {.format = StorageFormat::kF32}, route.buffer,
                                route.place, store));
  }
  return absl::OkStatus();
}

absl::Status LoadBand(const Weight& weight, const Band& band, const Route& route,
                      PartLoader& loader, Backend& backend) {
  const Matrix matrix = MatrixOf(band, route.place);
  for (const WeightPart& part : band.parts) {
    const auto store = [&](int first_in_part, std::span<std::byte> rows) {
      const int first_row = part.first_row + first_in_part;
      RETURN_IF_ERROR(backend.PackRows(rows, first_row - band.first_row, matrix));
      if (route.row_factors.empty()) return absl::OkStatus();
      const std::vector<float> factors = RowFactors(matrix, rows);
      return backend.Store(std::as_bytes(std::span(factors)),
                           std::as_writable_bytes(route.row_factors.subspan(first_row)).data());
    };
    RETURN_IF_ERROR(loader.Load(weight, part, band, route.buffer, route.place, store));
  }
  return absl::OkStatus();
}

// A batch of transposed rows takes a read for each column, and one that is to be quantised must
// keep every thread busy, so both should be long. The CPU's buffer is short, but its logits tile is
// host memory too, and idle. So are the activations before it, which transposed codes also borrow,
// as an unpacked row fills twice the bytes that were read for it.
std::span<std::byte> BufferFor(const Weight& weight, const Capacity& capacity,
                               const ArenaLayout& layout, std::span<std::byte> arena,
                               Backend& backend) {
  constexpr int64_t kEnoughBytes = 16 * kMiB;
  const std::span<std::byte> usual = backend.LoadBuffer();
  const bool is_transposed = std::ranges::any_of(weight.parts, IsTransposed);
  const bool wants_more = is_transposed || capacity.quantization != Quantization::kNone;
  if (!wants_more || !NeedsOf(capacity.device).ArenaIsOnHost()) return usual;

  Region idle = layout.logits_tile;
  if (is_transposed && weight.format == StorageFormat::kQuantized) {
    const int64_t more = std::clamp<int64_t>(RoundUp(kEnoughBytes - idle.bytes, kRegionAlignment),
                                             0, idle.offset - layout.activations.offset);
    idle = {.offset = idle.offset - more, .bytes = idle.bytes + more};
  }
  return idle.bytes > std::ssize(usual) ? idle.In(arena) : usual;
}

absl::StatusOr<std::span<const float>> StoreFloats(const std::vector<float>& numbers,
                                                   std::span<std::byte> place, Backend& backend) {
  if (!numbers.empty()) {
    RETURN_IF_ERROR(backend.Store(std::as_bytes(std::span(numbers)), place.data()));
  }
  return FloatsAt(place);
}

}  // namespace

absl::StatusOr<ModelWeights> LoadWeights(const ModelLayout& model, const Capacity& capacity,
                                         std::span<std::byte> arena, Backend& backend) {
  const ModelSpec& spec = model.spec;
  const ArenaLayout layout = LayOutArena(model, capacity);
  const std::span<float> head_factors = layout.head_factors.In<float>(arena);
  ASSIGN_OR_RETURN(const std::vector<InputFile> files, InputFile::OpenAll(model.files));

  ModelWeights weights{.layers = std::vector<LayerWeights>(spec.num_layers())};
  PartLoader loader(files, backend, weights.digest);
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Weight& weight = model.weights[i];
    Route route = {.buffer = BufferFor(weight, capacity, layout, arena, backend),
                   .place = layout.weights[i].In(arena)};
    if (weight.role == WeightRole::kHead) route.row_factors = head_factors;
    if (weight.role == WeightRole::kGateUp) {
      ASSIGN_OR_RETURN(std::vector<float> factors,
                       ReadMlpFactors(files, model, weight.layer, capacity.quantization));
      loader.SetMlpFactors(std::move(factors));
    }
    std::vector<Matrix> bands;
    if (weight.kind == WeightKind::kMatrix) {
      for (const Band& band : BandsOf(spec, weight, capacity)) {
        RETURN_IF_ERROR(LoadBand(weight, band, route, loader, backend));
        bands.push_back(MatrixOf(band, route.place));
      }
    } else {
      RETURN_IF_ERROR(LoadVector(weight, route, loader, backend));
    }
    Bind(spec, weight, route.place, bands, weights);
  }
  if (spec.tied_head) weights.head = weights.embedding;
  if (spec.normalised_head) weights.head.row_factors = head_factors.data();
  if (capacity.num_ranks > 1) {
    weights.embedding.whole_rows = weights.head.whole_rows = spec.vocab_size;
  }

  for (size_t i = 0; i < spec.ropes.size(); ++i) {
    ASSIGN_OR_RETURN(const std::span<const float> frequencies,
                     StoreFloats(RopeFrequencies(spec.ropes[i], capacity.max_model_len),
                                 layout.rope_frequencies[i].In(arena), backend));
    weights.rope_frequencies.push_back(frequencies);
  }
  ASSIGN_OR_RETURN(weights.alibi_slopes,
                   StoreFloats(spec.alibi_slopes, layout.alibi_slopes.In(arena), backend));
  return weights;
}

}  // namespace cistern
