#include "tests/worker/test_worker.h"

#include <gmock/gmock.h>

#include <utility>

#include "tests/support/status_matchers.h"
#include "worker/service/cpu_device.h"

namespace cistern {
namespace {

// The CPU back end, with a hook in the op that each step calls once.
class HookedBackend final : public Backend {
 public:
  HookedBackend(std::unique_ptr<Backend> cpu, const std::function<void()>& hook)
      : cpu_(std::move(cpu)), hook_(hook) {}

  void Embed(const Matrix& table, std::span<const TokenId> tokens, float scale,
             Tensor out) override {
    hook_();
    cpu_->Embed(table, tokens, scale, out);
  }

  BackendReport Describe() const override { return cpu_->Describe(); }
  KvFormat KvFormatFor(KvFormat planned, int head_size) const override {
    return cpu_->KvFormatFor(planned, head_size);
  }
  std::span<std::byte> LoadBuffer() override { return cpu_->LoadBuffer(); }
  absl::Status Store(std::span<const std::byte> bytes, std::byte* to) override {
    return cpu_->Store(bytes, to);
  }
  absl::Status PackRows(std::span<const std::byte> rows, int first_row,
                        const Matrix& matrix) override {
    return cpu_->PackRows(rows, first_row, matrix);
  }
  absl::Status WarmUp(Ops ops) override { return cpu_->WarmUp(ops); }
  absl::Status Run(const StepViews& step, Ops ops) override { return cpu_->Run(step, ops); }
  void AddPositions(Batch batch, const Matrix& table, Tensor residual) override {
    cpu_->AddPositions(batch, table, residual);
  }
  void StoreTokens(Batch batch, std::span<const TokenId> tokens,
                   std::span<TokenId> pool_tokens) override {
    cpu_->StoreTokens(batch, tokens, pool_tokens);
  }
  void GatherRows(Tensor x, std::span<const int> rows, Tensor out) override {
    cpu_->GatherRows(x, rows, out);
  }
  void AddAndNorm(const ResidualDelta& update, Tensor residual, const Norm& norm,
                  Tensor out) override {
    cpu_->AddAndNorm(update, residual, norm, out);
  }
  void MatMul(Tensor x, const Matrix& weight, std::span<const float> bias, Tensor out) override {
    cpu_->MatMul(x, weight, bias, out);
  }
  Communicator* communicator() override { return cpu_->communicator(); }
  void SumOverRanks(Tensor x) override { cpu_->SumOverRanks(x); }
  void Activate(Activation activation, Tensor x, Tensor out) override {
    cpu_->Activate(activation, x, out);
  }
  void RotaryAngles(Batch batch, std::span<const float> frequencies, float magnitude,
                    Tensor out) override {
    cpu_->RotaryAngles(batch, frequencies, magnitude, out);
  }
  void NormHeads(Tensor qkv, const KvLayer& kv, std::span<const float> scales,
                 float epsilon) override {
    cpu_->NormHeads(qkv, kv, scales, epsilon);
  }
  void RopeAndWriteKv(Batch batch, Tensor angles, Tensor qkv, const KvLayer& kv) override {
    cpu_->RopeAndWriteKv(batch, angles, qkv, kv);
  }
  void Attention(Batch batch, Tensor qkv, const KvLayer& kv, const AttentionRules& rules,
                 Tensor out) override {
    cpu_->Attention(batch, qkv, kv, rules, out);
  }
  void Score(Tensor x, const Matrix& head, std::span<const ScoreRow> rows, std::span<float> tile,
             std::span<RowLogprobs> out) override {
    cpu_->Score(x, head, rows, tile, out);
  }
  void Sample(Tensor x, const Matrix& head, std::span<const SampleRow> rows,
              std::span<const TokenId> pool_tokens, std::span<float> tile,
              std::span<RowLogprobs> out) override {
    cpu_->Sample(x, head, rows, pool_tokens, tile, out);
  }

 private:
  std::unique_ptr<Backend> cpu_;
  const std::function<void()>& hook_;
};

Device HookedCpu(const std::function<void()>& hook) {
  Device device = CpuDevice();
  device.make_backend = [&hook](const ModelSpec&, const Capacity& capacity,
                                std::span<std::byte> scratch,
                                const Peers& peers) -> std::unique_ptr<Backend> {
    return std::make_unique<HookedBackend>(MakeCpuBackend(capacity, scratch, peers), hook);
  };
  return device;
}

template <typename Id, typename Int>
std::vector<Id> Ids(const std::vector<Int>& values) {
  return std::vector<Id>(values.begin(), values.end());
}

}  // namespace

std::vector<TokenId> Prompt(int length, int variant) {
  std::vector<TokenId> tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = ((i * 37) + (variant * 11) + 5) % 300;
  return tokens;
}

Chunk FirstChunk(uint64_t sequence, std::vector<TokenId> prompt, const std::vector<int>& blocks,
                 int position) {
  const int length = static_cast<int>(prompt.size());
  return {.sequence = SequenceId(sequence),
          .start = SequenceStart{.tokens = std::move(prompt),
                                 .num_prompt_tokens = length,
                                 .sampling = {.rules = {.temperature = 0}}},
          .new_blocks = Ids<BlockId>(blocks),
          .position = position,
          .num_tokens = length - position,
          .sample = true};
}

Chunk NextChunk(uint64_t sequence, int position, const std::vector<int>& new_blocks) {
  return {.sequence = SequenceId(sequence),
          .new_blocks = Ids<BlockId>(new_blocks),
          .position = position,
          .num_tokens = 1,
          .sample = true};
}

Chunk Scoring(Chunk chunk) {
  chunk.score_position = chunk.position + 1;
  chunk.num_scored = chunk.num_tokens - 1;
  return chunk;
}

Chunk Masked(Chunk chunk) {
  chunk.masked = true;
  return chunk;
}

TestWorker::TestWorker(const TestCheckpoint& checkpoint, const Capacity& capacity, int num_shards)
    : capacity_(capacity), worker_(HookedCpu(during_steps_)) {
  checkpoint.Write(dir(), num_shards);
  StartNextEpoch();
}

void TestWorker::StartNextEpoch() {
  EXPECT_THAT(worker_.Initialize(++epoch_, dir(), capacity_, {}), IsOk());
  EXPECT_THAT(worker_.Connect(epoch_, {{""}}), IsOk());
  last_step_ = StepId();
}

StepPlan TestWorker::NextPlan(std::vector<Chunk> chunks) {
  return {.epoch = epoch_, .step = ++last_step_, .chunks = std::move(chunks)};
}

absl::StatusOr<StepResult> TestWorker::Step(std::vector<Chunk> chunks) {
  StepResult copy;
  RETURN_IF_ERROR(
      worker_.Step(NextPlan(std::move(chunks)), [&](const StepResult& result) { copy = result; }));
  return copy;
}

Acknowledgement TestWorker::Release(uint64_t after_step, const std::vector<uint64_t>& sequences) {
  auto acknowledgement = std::make_shared<std::optional<absl::Status>>();
  worker_.FinishAndRelease({epoch_, StepId(after_step), Ids<SequenceId>(sequences)},
                           [acknowledgement](const absl::Status& status) {
                             EXPECT_FALSE(acknowledgement->has_value());
                             *acknowledgement = status;
                           });
  return acknowledgement;
}

}  // namespace cistern
