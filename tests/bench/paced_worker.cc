// A real worker whose back end computes nothing and takes 5 ms a step, as a GPU might. Every 200
// steps it prints, as JSON on stderr, how long it was left idle between them.
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "worker/runtime/host_arena.h"
#include "worker/service/worker_main.h"

namespace cistern {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kStepTime(5);
constexpr int kStepsPerReport = 200;
constexpr TokenId kToken = 'x';

class PacedBackend final : public Backend {
 public:
  absl::Status Run(const StepViews& step, Ops /*ops*/) override {
    const Clock::time_point began = Clock::now();
    if (ended_ != Clock::time_point()) idle_ += began - ended_;
    for (RowLogprobs& row : step.sampled) row = {.chosen = {kToken, -1}};
    num_sequences_ += std::ssize(step.batch);
    if (++num_steps_ % kStepsPerReport == 0) {
      const std::chrono::duration<double> idle = std::exchange(idle_, {}) / kStepsPerReport;
      fmt::print(stderr, "{{\"sequences\": {}, \"idle_seconds\": {}}}\n",
                 std::exchange(num_sequences_, 0) / kStepsPerReport, idle.count());
    }
    std::this_thread::sleep_until(began + kStepTime);
    ended_ = Clock::now();
    return absl::OkStatus();
  }

  BackendReport Describe() const override { return {.description = "paced"}; }
  Communicator* communicator() override { return nullptr; }
  std::span<std::byte> LoadBuffer() override { return load_buffer_; }
  absl::Status Store(std::span<const std::byte>, std::byte*) override { return {}; }
  absl::Status PackRows(std::span<const std::byte>, int, const Matrix&) override { return {}; }
  absl::Status WarmUp(Ops) override { return {}; }
  void Embed(const Matrix&, std::span<const TokenId>, float, Tensor) override {}
  void AddPositions(Batch, const Matrix&, Tensor) override {}
  void StoreTokens(Batch, std::span<const TokenId>, std::span<TokenId>) override {}
  void GatherRows(Tensor, std::span<const int>, Tensor) override {}
  void AddAndNorm(const ResidualDelta&, Tensor, const Norm&, Tensor) override {}
  void MatMul(Tensor, const Matrix&, std::span<const float>, Tensor) override {}
  void SumOverRanks(Tensor) override {}
  void Activate(Activation, Tensor, Tensor) override {}
  void RotaryAngles(Batch, std::span<const float>, float, Tensor) override {}
  void NormHeads(Tensor, const KvLayer&, std::span<const float>, float) override {}
  void RopeAndWriteKv(Batch, Tensor, Tensor, const KvLayer&) override {}
  void Attention(Batch, Tensor, const KvLayer&, const AttentionRules&, Tensor) override {}
  void Score(Tensor, const Matrix&, std::span<const ScoreRow>, std::span<float>,
             std::span<RowLogprobs>) override {}
  void Sample(Tensor, const Matrix&, std::span<const SampleRow>, std::span<const TokenId>,
              std::span<float>, std::span<RowLogprobs>) override {}

 private:
  std::vector<std::byte> load_buffer_ = std::vector<std::byte>(kMiB);
  Clock::time_point ended_;
  Clock::duration idle_{};
  int64_t num_steps_ = 0;
  int64_t num_sequences_ = 0;
};

Device PacedDevice(const WorkerFlags& /*flags*/) {
  return {.name = "cpu", .make_arena = MakeHostArena, .make_backend = [](const auto&...) {
            return std::make_unique<PacedBackend>();
          }};
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  return cistern::WorkerMain({argv, static_cast<size_t>(argc)},
                             {.name = "paced_worker", .make_device = cistern::PacedDevice});
}
