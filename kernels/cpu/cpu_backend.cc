#include "kernels/cpu/cpu_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <string_view>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/exchange.h"
#include "kernels/cpu/indexing.h"
#include "kernels/cpu/matmul/matmul.h"
#include "kernels/cpu/sampling/sampling.h"
#include "kernels/cpu/sampling/scoring.h"
#include "kernels/cpu/workspace.h"

namespace cistern {
namespace cpu {
namespace {

// Large enough for a whole panel of long rows, and small enough that they are packed from cache.
constexpr size_t kMaxLoadBufferBytes = 2 * kMiB;

constexpr const char* kNoBf16Unit =
    "this CPU has neither AVX-512 BF16 nor AMX, so --dtype bfloat16 is slower than auto";

constexpr const char* kNoBf16Codes =
    "with --dtype bfloat16 the CPU multiplies quantised matrices in float32, which is much slower "
    "than auto";

std::span<float> Row(Tensor tensor, int row) {
  return {RowOf(AsFloats(tensor), row), static_cast<size_t>(tensor.cols)};
}

void RmsNormInPlace(float* x, std::span<const float> scale, float epsilon) {
  AddAndNormRow(/*delta=*/nullptr, x, {.epsilon = epsilon, .scale = scale}, x);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Capacity& capacity, std::span<std::byte> scratch, const Peers& peers,
             IntegerUnit best_unit)
      : workspace_(KernelChoice(capacity.cpu_arithmetic, best_unit), capacity.num_threads, scratch),
        exchange_(peers),
        load_buffer_(scratch.first(std::min(scratch.size(), kMaxLoadBufferBytes))),
        warning_(workspace_.kernels().RoundsWithoutGain() ? kNoBf16Unit : "") {}

  BackendReport Describe() const override {
    const int num_threads = workspace_.num_threads();
    const KernelChoice& kernels = workspace_.kernels();
    std::set<std::string_view> names = kernel_names_;
    std::set<std::string_view> types = activation_types_;
    if (names.empty()) {
      constexpr Matrix kUsual = {.cols = kAmxStepInputs};
      names.insert(kernels.For(kUsual).Name());
      types.insert(kernels.ActivationTypeFor(kUsual));
    }
    return {.description =
                fmt::format("CPU, {}, {}, {} thread{}", fmt::join(names, " and "),
                            fmt::join(types, " and "), num_threads, num_threads == 1 ? "" : "s"),
            .warning = warning_};
  }

  KvFormat KvFormatFor(KvFormat planned, int head_size) const override {
    return planned == KvFormat::kF16 ? workspace_.kernels().BestKvFormat(head_size) : planned;
  }

  Communicator* communicator() override { return exchange_.communicator(); }

  std::span<std::byte> LoadBuffer() override { return load_buffer_; }

  void RunLoadTasks(int num_tasks, absl::FunctionRef<void(int task)> run) override {
    workspace_.ParallelFor(num_tasks, [run](int task, int /*thread*/) { run(task); });
  }

  absl::Status Store(std::span<const std::byte> bytes, std::byte* to) override {
    std::ranges::copy(bytes, to);
    return absl::OkStatus();
  }

  absl::Status PackRows(std::span<const std::byte> rows, int first_row,
                        const Matrix& matrix) override {
    kernel_names_.insert(workspace_.kernels().For(matrix).Name());
    activation_types_.insert(workspace_.kernels().ActivationTypeFor(matrix));
    if (workspace_.kernels().WidensWithoutGain(matrix)) warning_ = kNoBf16Codes;
    cpu::PackRows(workspace_, rows, first_row, matrix);
    return absl::OkStatus();
  }

  absl::Status WarmUp(Ops /*ops*/) override { return absl::OkStatus(); }

  absl::Status Run(const StepViews& step, Ops ops) override {
    masks_ = step.masks;
    ops(step);
    masks_ = nullptr;
    return exchange_.TakeStatus();
  }

  void Embed(const Matrix& table, std::span<const TokenId> tokens, float scale,
             Tensor out) override {
    cpu::Embed(workspace_, table, TokensOfRank(table, exchange_.peers().rank), tokens, scale,
               AsFloats(out));
    SumOverRanks(out);
  }

  void AddPositions(Batch batch, const Matrix& table, Tensor residual) override {
    cpu::AddPositions(workspace_, batch, table, AsFloats(residual));
  }

  void StoreTokens(Batch batch, std::span<const TokenId> tokens,
                   std::span<TokenId> pool_tokens) override {
    for (const BatchSequence& sequence : batch) {
      for (int i = 0; i < sequence.num_rows; ++i) {
        pool_tokens[PoolIndexOf(sequence.block_table, sequence.position + i)] =
            tokens[sequence.first_row + i];
      }
    }
  }

  void GatherRows(Tensor x, std::span<const int> rows, Tensor out) override {
    workspace_.ForEachRow(static_cast<int>(rows.size()), x.cols,
                          [&](int i) { std::ranges::copy(Row(x, rows[i]), Row(out, i).begin()); });
  }

  void AddAndNorm(const ResidualDelta& update, Tensor residual, const Norm& norm,
                  Tensor out) override {
    workspace_.ForEachRow(residual.rows, residual.cols, [&](int row) {
      float* delta = update.values.data == nullptr ? nullptr : Row(update.values, row).data();
      if (!update.norm_scale.empty()) RmsNormInPlace(delta, update.norm_scale, norm.epsilon);
      AddAndNormRow(delta, Row(residual, row).data(), norm, Row(out, row).data());
    });
  }

  void MatMul(Tensor x, const Matrix& weight, std::span<const float> bias, Tensor out) override {
    FloatTensor columns = AsFloats(out);
    columns.data += weight.first_output;
    if (!bias.empty()) bias = bias.subspan(weight.first_output);
    cpu::MatMul(workspace_, AsFloats(x), weight, bias, columns);
  }

  // Gathers the terms and adds them in rank order, so the bits are the same in any batch.
  void SumOverRanks(Tensor x) override {
    const Peers& peers = exchange_.peers();
    if (peers.alone()) return;
    const size_t count = static_cast<size_t>(x.rows) * x.cols;
    std::copy_n(AsFloats(x).data, count, peers.OwnPart<float>(count).begin());
    const std::span<const float> terms = exchange_.Gather<float>(count);
    workspace_.ForEachRow(x.rows, x.cols, [&](int row) {
      SumRows(RowOf(terms.data(), row, x.cols), peers.num_ranks, count, Row(x, row));
    });
  }

  void Activate(Activation activation, Tensor x, Tensor out) override {
    workspace_.ForEachRow(out.rows, x.cols,
                          [&](int row) { ActivateRow(activation, Row(x, row), Row(out, row)); });
  }

  void RotaryAngles(Batch batch, std::span<const float> frequencies, float magnitude,
                    Tensor out) override {
    workspace_.ForEachRow(out.rows, out.cols, [&](int row) {
      RotaryAnglesRow(PositionOf(SequenceOf(batch, row), row), frequencies, magnitude,
                      Row(out, row).data());
    });
  }

  void NormHeads(Tensor qkv, const KvLayer& kv, std::span<const float> scales,
                 float epsilon) override {
    const int size = kv.head_size;
    const int num_queries = (qkv.cols / size) - (2 * kv.num_kv_heads);
    workspace_.ForEachRow(qkv.rows, qkv.cols, [&](int row) {
      for (int head = 0; head < num_queries + kv.num_kv_heads; ++head) {
        RmsNormInPlace(RowOf(Row(qkv, row).data(), head, size),
                       head < num_queries ? scales.first(size) : scales.last(size), epsilon);
      }
    });
  }

  void RopeAndWriteKv(Batch batch, Tensor angles, Tensor qkv, const KvLayer& kv) override {
    workspace_.ForEachRow(qkv.rows, qkv.cols, [&](int row) {
      const BatchSequence& sequence = SequenceOf(batch, row);
      const int position = PositionOf(sequence, row);
      RopeAndWriteKvRow(Row(angles, row), Row(qkv, row), kv,
                        sequence.block_table[position / kBlockSize], position % kBlockSize);
    });
  }

  void Attention(Batch batch, Tensor qkv, const KvLayer& kv, const AttentionRules& rules,
                 Tensor out) override {
    cpu::Attention(workspace_, batch, AsFloats(qkv), kv, rules, AsFloats(out));
  }

  void Score(Tensor x, const Matrix& head, std::span<const ScoreRow> rows, std::span<float> tile,
             std::span<RowLogprobs> out) override {
    cpu::Score(workspace_, exchange_, AsFloats(x), head, rows, tile, out);
  }

  void Sample(Tensor x, const Matrix& head, std::span<const SampleRow> rows,
              std::span<const TokenId> pool_tokens, std::span<float> tile,
              std::span<RowLogprobs> out) override {
    cpu::Sample(workspace_, exchange_, AsFloats(x), head, rows, masks_, pool_tokens, tile, out);
  }

 private:
  Workspace workspace_;
  Exchange exchange_;
  const RowMasks* masks_ = nullptr;          // Of the step that is running.
  std::span<std::byte> load_buffer_;         // Part of the scratch, so PackRows must use none.
  std::set<std::string_view> kernel_names_;  // The kernels that have packed a matrix.
  std::set<std::string_view> activation_types_;
  const char* warning_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(const Capacity& capacity, std::span<std::byte> scratch,
                                        const Peers& peers, cpu::IntegerUnit best_unit) {
  return std::make_unique<cpu::CpuBackend>(capacity, scratch, peers, best_unit);
}

}  // namespace cistern
