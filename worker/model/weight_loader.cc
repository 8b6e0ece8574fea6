#include "worker/model/weight_loader.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "common/model/input_file.h"
#include "common/model/memory/device_needs.h"
#include "common/model/memory/worker_memory.h"
#include "common/model/part_reader.h"
#include "worker/model/convert.h"

namespace cistern {
namespace {

Matrix MatrixAt(std::span<std::byte> place, const Weight& weight) {
  return {.data = place.data(), .format = weight.format, .rows = weight.rows, .cols = weight.cols};
}

std::span<float> FloatsAt(std::span<std::byte> place) {
  return {reinterpret_cast<float*>(place.data()), place.size() / sizeof(float)};
}

// Points the member of `weights` that has this weight's role at `place`.
void Bind(const ModelSpec& spec, const Weight& weight, std::span<std::byte> place,
          ModelWeights& weights) {
  LayerWeights& layer = weights.layers[weight.layer];
  const auto bind_linear = [&](Linear& linear) {
    if (weight.kind == WeightKind::kBias) {
      linear.bias = FloatsAt(place);
    } else {
      linear.matrix = MatrixAt(place, weight);
    }
  };
  const auto bind_norm = [&](Norm& norm) {
    norm.kind = spec.norm;
    norm.epsilon = spec.norm_epsilon;
    (weight.kind == WeightKind::kShift ? norm.shift : norm.scale) = FloatsAt(place);
  };
  // clang-format off
  switch (weight.role) {
    case WeightRole::kEmbedding:        weights.embedding = MatrixAt(place, weight); break;
    case WeightRole::kPositions:        weights.positions = MatrixAt(place, weight); break;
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
    case WeightRole::kHead:             weights.head = MatrixAt(place, weight); break;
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
std::vector<float> RowFactors(const Weight& weight, std::span<const std::byte> rows) {
  constexpr double kShortest = 1e-12;  // As in PyTorch's `normalize`.
  const size_t row_bytes = BytesOf(weight.format, weight.cols);
  std::vector<float> factors(rows.size() / row_bytes);
  for (size_t row = 0; row < factors.size(); ++row) {
    const double squares = SumOfSquares(weight.format, rows.subspan(row * row_bytes, row_bytes));
    factors[row] = static_cast<float>(1 / std::max(std::sqrt(squares), kShortest));
  }
  return factors;
}

// Takes rows in the weight's own format, and may overwrite them.
absl::Status StoreRows(const Weight& weight, int first_row, std::span<std::byte> rows,
                       const Route& route, Backend& backend) {
  if (weight.kind != WeightKind::kMatrix) {
    if (weight.stored_minus_one) {
      for (float& number : FloatsAt(rows)) ++number;
    }
    return backend.Store(rows, &route.place[first_row * sizeof(float)]);
  }
  RETURN_IF_ERROR(backend.PackRows(rows, first_row, MatrixAt(route.place, weight)));
  if (route.row_factors.empty()) return absl::OkStatus();
  const std::vector<float> factors = RowFactors(weight, rows);
  return backend.Store(std::as_bytes(std::span(factors)),
                       std::as_writable_bytes(route.row_factors.subspan(first_row)).data());
}

// Fills `out` with rows in their stored format. Each task hashes what it has just read, while that
// is in its core's cache.
absl::Status ReadAndHash(const InputFile& file, const Weight& weight, const WeightPart& part,
                         int first_row, std::span<std::byte> out, Backend& backend,
                         WeightDigest& digest) {
  constexpr int64_t kTaskBytes = 128 * kKiB;
  const int64_t row_bytes = BytesOf(part.format, weight.cols);
  const auto num_rows = static_cast<int>(std::ssize(out) / row_bytes);
  // Transposed rows take a read for each column, however few they are.
  const int task_rows =
      weight.transposed ? num_rows : static_cast<int>(CeilDiv(kTaskBytes, row_bytes));
  std::mutex mutex;
  absl::Status status;
  backend.RunLoadTasks(CeilDiv(num_rows, task_rows), [&](int task) {
    const int row = task * task_rows;
    const auto rows = out.subspan(row * row_bytes, std::min(task_rows, num_rows - row) * row_bytes);
    const absl::Status read = ReadRows(file, part, first_row + row, weight.cols, rows);
    WeightDigest own;
    own.AddRows(weight, part, first_row + row, rows);
    const std::scoped_lock lock(mutex);
    status.Update(read);
    digest.Add(own);
  });
  return status;
}

// Moves a part to its place, as many rows at a time as the buffer holds.
absl::Status LoadPart(const InputFile& file, const Weight& weight, const WeightPart& part,
                      const Route& route, Backend& backend, WeightDigest& digest) {
  const bool converted = part.format != weight.format;
  const auto row_bytes = [&](StorageFormat format) { return BytesOf(format, weight.cols); };
  int batch_rows = static_cast<int>(std::min<int64_t>(
      part.rows,
      std::ssize(route.buffer) / row_bytes(converted ? StorageFormat::kF32 : weight.format)));
  if (batch_rows == 0) return Invalid("{}: rows of {} are too long", part.name, weight.cols);
  if (batch_rows > kMatrixRowAlignment) batch_rows -= batch_rows % kMatrixRowAlignment;

  for (int row = 0; row < part.rows; row += batch_rows) {
    const int count = std::min(batch_rows, part.rows - row);
    const auto rows_as = [&](StorageFormat format) {
      return route.buffer.first(count * row_bytes(format));
    };
    RETURN_IF_ERROR(ReadAndHash(file, weight, part, row, rows_as(part.format), backend, digest));
    if (converted) ConvertInPlace(part.format, weight.format, rows_as(StorageFormat::kF32));
    RETURN_IF_ERROR(
        StoreRows(weight, part.first_row + row, rows_as(weight.format), route, backend));
  }
  return absl::OkStatus();
}

// A batch of transposed rows takes a read for each column, so it should be long. The CPU's buffer
// is short, but its logits tile is host memory too, and idle.
std::span<std::byte> BufferFor(const Weight& weight, const Capacity& capacity,
                               std::span<std::byte> logits_tile, Backend& backend) {
  const std::span<std::byte> usual = backend.LoadBuffer();
  const bool may_borrow = weight.transposed && NeedsOf(capacity.device).ArenaIsOnHost();
  return may_borrow && logits_tile.size() > usual.size() ? logits_tile : usual;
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
  for (size_t i = 0; i < model.weights.size(); ++i) {
    Weight weight = model.weights[i];
    weight.format = FormatInMemory(weight, capacity);
    Route route = {.buffer = BufferFor(weight, capacity, layout.logits_tile.In(arena), backend),
                   .place = layout.weights[i].In(arena)};
    if (weight.role == WeightRole::kHead) route.row_factors = head_factors;
    for (const WeightPart& part : weight.parts) {
      RETURN_IF_ERROR(LoadPart(files[part.file], weight, part, route, backend, weights.digest));
    }
    Bind(spec, weight, route.place, weights);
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
