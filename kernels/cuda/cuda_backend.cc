#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <string_view>
#include <thread>
#include <utility>

#include "common/model/buffer_sizes.h"
#include "kernels/cuda/gpu_setup.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/library_memory.h"
#include "kernels/cuda/quantized/launch.h"
#include "kernels/cuda/ranks/rehearsal_collectives.h"
#include "kernels/row_masks.h"

namespace cistern {
namespace cuda {
namespace {

Tensor LogitsIn(std::span<float> tile, int rows, int num_tokens) {
  return {std::as_writable_bytes(tile).data(), DType::kF32, rows,
          RoundUp(num_tokens, kMatrixRowAlignment)};
}

// Calls use(rows, first_row) for each run of up to `run_rows` rows of `x`.
template <typename Use>
void ForEachRun(Tensor x, int run_rows, const Use& use) {
  for (int first = 0; first < x.rows; first += run_rows) {
    use(x.Rows(first, std::min(run_rows, x.rows - first)), first);
  }
}

// Kernels read the BatchPlan that Run made of the batch, so ops have no use for the batch itself.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(GpuSetup setup) : setup_(std::move(setup)) {}

  absl::Status OpenCommunicator() {
    ASSIGN_OR_RETURN(
        communicator_,
        MakeNcclCommunicator({.ordinal = setup_.ordinal,
                              .rank = peers().rank,
                              .num_ranks = peers().num_ranks,
                              .stream = stream(),
                              .use_graphs = setup_.capacity.cuda.use_graphs,
                              .destroy_graphs = [this] { setup_.queue.DestroyGraphs(); }}));
    return absl::OkStatus();
  }

  BackendReport Describe() const override { return ReportOf(setup_, libraries_); }

  Communicator* communicator() override { return communicator_.get(); }

  std::span<std::byte> LoadBuffer() override { return setup_.queue.pinned(); }

  // Filling the pinned buffer takes far longer than starting a thread. A second thread saves more
  // time than hashing the weights costs.
  void RunLoadTasks(int num_tasks, absl::FunctionRef<void(int task)> run) override {
    std::atomic<int> next = 0;
    const auto take_tasks = [&] {
      for (int task = next++; task < num_tasks; task = next++) run(task);
    };
    const std::jthread helper = num_tasks > 1 ? std::jthread(take_tasks) : std::jthread();
    take_tasks();
  }

  absl::Status Store(std::span<const std::byte> bytes, std::byte* to) override {
    RETURN_IF_ERROR(UseDevice());
    RETURN_IF_ERROR(Upload(stream(), bytes.data(), to, bytes.size()));
    return Wait(stream());
  }

  absl::Status PackRows(std::span<const std::byte> rows, int first_row,
                        const Matrix& matrix) override {
    if (matrix.format == StorageFormat::kQuantized) {
      RETURN_IF_ERROR(UseDevice());
      return setup_.multiplier.PackQuantized(stream(), rows, first_row, matrix);
    }
    return Store(rows, matrix.data + (first_row * BytesOf(matrix.format, matrix.cols)));
  }

  // A kernel's first launch may wait for the stream. Behind a collective whose peer is lost it
  // would wait for ever, so every kernel is first run without the peers.
  absl::Status Prepare(Ops ops) override {
    if (std::exchange(is_prepared_, true)) return status_;
    RehearsalCollectives stand_in(stream(), peers().rank, peers().num_ranks);
    UseCollectives(&stand_in);
    const auto launch = std::bind_front(&CudaBackend::Launch, this, ops);
    const absl::Status status = OnDevice([&] {
      RETURN_IF_ERROR(setup_.queue.Rehearse(launch));
      return setup_.multiplier.Freeze(stream());
    });
    UseCollectives(communicator_.get());
    return status;
  }

  absl::Status WarmUp(Ops ops) override {
    const auto launch = std::bind_front(&CudaBackend::Launch, this, ops);
    return OnDevice([&] {
      RETURN_IF_ERROR(Prepare(ops));
      if (!peers().alone()) RETURN_IF_ERROR(setup_.queue.Rehearse(launch));
      RETURN_IF_ERROR(setup_.queue.RecordGraphs(launch));
      if (communicator_ != nullptr) communicator_->Freeze();
      // Measure only the first time: later, the process grows for other reasons too.
      return std::exchange(is_warm_, true) ? absl::OkStatus() : MeasureLibraries();
    });
  }

  absl::Status Run(const StepViews& step, Ops ops) override {
    const auto launch = std::bind_front(&CudaBackend::Launch, this, ops);
    const auto draw_masked = [&](const StagedStep& staged) { return DrawMasked(step, staged); };
    return OnDevice([&] { return setup_.queue.Run(step, launch, draw_masked); });
  }

  void Embed(const Matrix& table, std::span<const TokenId> tokens, float scale,
             Tensor out) override {
    const auto embed = table.format == StorageFormat::kQuantized ? EmbedQuantized : cuda::Embed;
    embed(stream(), table, TokensOfRank(table, peers().rank), tokens.data(), scale, out);
    CheckLaunch("launching Embed");
    // All terms but one are zero, so their order does not matter.
    if (!peers().alone() && status_.ok()) status_ = collectives_->AllReduce(out);
  }

  void AddPositions(Batch /*batch*/, const Matrix& table, Tensor residual) override {
    const auto add =
        table.format == StorageFormat::kQuantized ? AddQuantizedPositions : cuda::AddPositions;
    add(stream(), plan_.places, table, residual);
    CheckLaunch("launching AddPositions");
  }

  void StoreTokens(Batch /*batch*/, std::span<const TokenId> tokens,
                   std::span<TokenId> pool_tokens) override {
    cuda::StoreTokens(stream(), plan_.places, tokens, pool_tokens.data());
    CheckLaunch("launching StoreTokens");
  }

  void GatherRows(Tensor x, std::span<const int> rows, Tensor out) override {
    cuda::GatherRows(stream(), x, rows.data(), out);
    CheckLaunch("launching GatherRows");
  }

  void AddAndNorm(const ResidualDelta& update, Tensor residual, const Norm& norm,
                  Tensor out) override {
    cuda::AddAndNorm(stream(), update, residual, norm, out);
    CheckLaunch("launching AddAndNorm");
  }

  void MatMul(Tensor x, const Matrix& weight, std::span<const float> bias, Tensor out) override {
    status_.Update(
        setup_.multiplier.Run(stream(), x, weight, bias.empty() ? nullptr : bias.data(), out));
  }

  void SumOverRanks(Tensor x) override {
    if (peers().alone() || !status_.ok()) return;
    // The sum of two terms is the same in either order.
    if (!setup_.capacity.cuda.batch_invariant || peers().num_ranks == 2) {
      status_ = collectives_->AllReduce(x);
      return;
    }
    const size_t bytes = CopyToOwnPart(x);
    SumParts(stream(), Gather<std::byte>(bytes), peers().num_ranks, x);
    CheckLaunch("launching SumParts");
  }

  void Activate(Activation activation, Tensor x, Tensor out) override {
    cuda::Activate(stream(), activation, x, out);
    CheckLaunch("launching Activate");
  }

  void RotaryAngles(Batch /*batch*/, std::span<const float> frequencies, float magnitude,
                    Tensor out) override {
    cuda::RotaryAngles(stream(), plan_.places, frequencies.data(), magnitude, out);
    CheckLaunch("launching RotaryAngles");
  }

  void NormHeads(Tensor qkv, const KvLayer& kv, std::span<const float> scales,
                 float epsilon) override {
    cuda::NormHeads(stream(), qkv, kv, scales.data(), epsilon);
    CheckLaunch("launching NormHeads");
  }

  void RopeAndWriteKv(Batch /*batch*/, Tensor angles, Tensor qkv, const KvLayer& kv) override {
    cuda::RopeAndWriteKv(stream(), plan_.places, angles, qkv, kv);
    CheckLaunch("launching RopeAndWriteKv");
  }

  void Attention(Batch /*batch*/, Tensor qkv, const KvLayer& kv, const AttentionRules& rules,
                 Tensor out) override {
    cuda::Attention(stream(), setup_.attention,
                    {plan_, qkv, kv, rules, setup_.capacity.cuda.batch_invariant,
                     setup_.attention_partials, out});
    CheckLaunch("launching Attention");
  }

  void Score(Tensor x, const Matrix& head, std::span<const ScoreRow> rows, std::span<float> tile,
             std::span<RowLogprobs> out) override {
    const TokenRange own = TokensOfRank(head, peers().rank);
    // The launches of many tiles could fill the stream behind a collective that never ends.
    if (!peers().alone() && status_.ok() && x.rows > CudaLogitsTileRows(setup_.capacity)) {
      status_ = collectives_->Wait();
    }
    ForEachTile(x, [&](Tensor some, int first) {
      const Logits logits = {LogitsIn(tile, some.rows, head.rows), own.count};
      ComputeLogits(some, head, logits.tile);
      if (peers().alone()) {
        cuda::Score(stream(), logits, &rows[first], &out[first]);
      } else {
        ScorePart(stream(), logits, own.first, &rows[first],
                  &peers().OwnPart<PartialScore>(x.rows)[first]);
      }
      CheckLaunch("launching Score");
    });
    if (peers().alone()) return;
    const PartialScore* parts = Gather<PartialScore>(x.rows);
    if (!status_.ok()) return;
    MergeScores(stream(), parts, peers().num_ranks, rows.data(), out.first(x.rows));
    CheckLaunch("launching MergeScores");
  }

  void Sample(Tensor x, const Matrix& head, std::span<const SampleRow> rows,
              std::span<const TokenId> pool_tokens, std::span<float> tile,
              std::span<RowLogprobs> out) override {
    last_sample_ = {x, head, pool_tokens.data(), tile, out.data()};
    ForEachTile(x, [&](Tensor some, int first) {
      const Tensor logits = LogitsIn(tile, some.rows, VocabSizeOf(head));
      ComputeWholeLogits(some, head, logits);
      ForEachRun(logits, CudaDrawRows(setup_.capacity), [&](Tensor drawn, int offset) {
        cuda::Sample(stream(), {drawn, VocabSizeOf(head)}, &rows[first + offset], /*masks=*/nullptr,
                     pool_tokens.data(), setup_.sampling_scratch, &out[first + offset]);
        CheckLaunch("launching Sample");
      });
    });
  }

 private:
  // What a step's Sample op was given.
  struct SampleCall {
    Tensor x;
    Matrix head;
    const TokenId* pool_tokens = nullptr;
    std::span<float> tile;
    RowLogprobs* out = nullptr;
  };

  const Peers& peers() const { return setup_.peers; }
  cudaStream_t stream() const { return setup_.queue.stream(); }

  // CUDA's current device is set for each thread, and calls may come on any thread.
  absl::Status UseDevice() const { return Check(cudaSetDevice(setup_.ordinal), "opening the GPU"); }

  // The failure from a lost peer is cleared, since the next epoch reconnects. Any other is
  // permanent.
  template <typename Body>
  absl::Status OnDevice(const Body& body) {
    if (absl::IsUnavailable(status_)) status_ = absl::OkStatus();
    if (status_.ok()) status_ = UseDevice();
    if (status_.ok()) status_ = body();
    return status_;
  }

  absl::Status Launch(Ops ops, const StagedStep& step) {
    plan_ = step.plan;
    ops(step.views);
    if (step.shape.decodes) decode_samples_[step.shape.rows] = last_sample_;
    return status_;
  }

  // Draws the rows that Sample left out. So a step with masks runs the same ops or graph as any
  // other, and the GPU works on those while the masks arrive. The logits of the last tile are still
  // there. An earlier tile's are computed again, if it has a masked row.
  absl::Status DrawMasked(const StepViews& step, const StagedStep& staged) {
    const SampleCall& call =
        staged.shape.decodes ? decode_samples_.at(staged.shape.rows) : last_sample_;
    const int vocab_size = VocabSizeOf(call.head);
    const int tile_rows = CudaLogitsTileRows(setup_.capacity);
    const int last_first = (call.x.rows - 1) / tile_rows * tile_rows;
    Mirror room = setup_.queue.masks();
    for (int first = last_first; first >= 0; first -= tile_rows) {
      const Tensor x = call.x.Rows(first, std::min(tile_rows, call.x.rows - first));
      if (!step.masks->AnyOf(first, x.rows)) continue;
      const Tensor logits = LogitsIn(call.tile, x.rows, vocab_size);
      if (first != last_first) ComputeWholeLogits(x, call.head, logits);

      const Tensor unpadded =
          logits.Rows(0, std::min(x.rows, step.masks->requests.back() + 1 - first));
      ForEachRun(
          unpadded, CudaMaskedDrawRows(setup_.capacity, vocab_size), [&](Tensor drawn, int offset) {
            if (!step.masks->AnyOf(first + offset, drawn.rows) || !status_.ok()) return;
            const MaskedDraws draws =
                StageMaskedDraws(step, staged, first + offset, drawn.rows, vocab_size, room);
            status_ = Upload(stream(), room.host.data(), room.device, draws.bytes);
            room.host = room.host.subspan(draws.bytes);  // The copy may not have been made yet.
            cuda::Sample(stream(), {drawn, vocab_size}, draws.rows, draws.masks, call.pool_tokens,
                         setup_.sampling_scratch, call.out + first + offset);
            CheckLaunch("launching Sample");
          });
    }
    return status_;
  }

  void UseCollectives(Collectives* collectives) {
    collectives_ = collectives;
    setup_.queue.WaitThrough(collectives);
  }

  void CheckLaunch(std::string_view what) { status_.Update(Check(cudaGetLastError(), what)); }

  // Sends Peers::OwnPart(count), and returns where every rank's will be.
  template <typename T>
  const T* Gather(size_t count) {
    const std::span<T> parts = peers().Parts<T>(count);
    if (status_.ok()) status_ = collectives_->AllGather(std::as_writable_bytes(parts));
    return parts.data();
  }

  template <typename Use>
  void ForEachTile(Tensor x, const Use& use) {
    ForEachRun(x, CudaLogitsTileRows(setup_.capacity), use);
  }

  // Computes the logits of this rank's tokens only.
  void ComputeLogits(Tensor x, Matrix head, Tensor out) {
    head.rows = out.cols;  // With its padding.
    MatMul(x, head, /*bias=*/{}, out);
    if (head.row_factors == nullptr) return;
    ScaleColumns(stream(), head.row_factors, out);
    CheckLaunch("launching ScaleColumns");
  }

  void ComputeWholeLogits(Tensor x, const Matrix& head, Tensor out) {
    if (peers().alone()) {
      ComputeLogits(x, head, out);
      return;
    }
    // cuBLAS wants an alignment that a rank's part of the exchange buffer may lack.
    const Tensor own = {out.data, DType::kF32, x.rows, head.rows};
    const size_t count = static_cast<size_t>(x.rows) * head.rows;
    ComputeLogits(x, head, own);
    CopyToOwnPart(own);
    JoinLogits(stream(), Gather<float>(count), head.rows, out);
    CheckLaunch("launching JoinLogits");
  }

  // Returns its size in bytes.
  size_t CopyToOwnPart(Tensor x) {
    const size_t bytes = static_cast<size_t>(x.rows) * x.cols * BytesOf(x.dtype);
    status_.Update(CopyOnDevice(stream(), x.data, peers().OwnPart<std::byte>(bytes).data(), bytes));
    return bytes;
  }

  absl::Status MeasureLibraries() {
    ASSIGN_OR_RETURN(const MemoryUse use, MeasureMemoryUse(setup_.gpu));
    ASSIGN_OR_RETURN(libraries_,
                     CheckGrowth(setup_.use_before, use, std::ssize(setup_.queue.pinned()),
                                 setup_.capacity.cuda));
    return absl::OkStatus();
  }

  GpuSetup setup_;
  std::unique_ptr<StreamCommunicator> communicator_;
  Collectives* collectives_ = nullptr;  // The communicator's, except in Prepare.
  bool is_prepared_ = false;
  bool is_warm_ = false;
  LibraryMemory libraries_;
  BatchPlan plan_;  // Of the step being launched.
  SampleCall last_sample_;
  std::map<int, SampleCall> decode_samples_;  // By padded rows, as a graph's replay calls no op.
  absl::Status status_;                       // The first failure.
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int ordinal, const ModelSpec& spec,
                                                         const Capacity& capacity,
                                                         std::span<std::byte> scratch,
                                                         const Peers& peers) {
  ASSIGN_OR_RETURN(cuda::GpuSetup setup, cuda::SetUpGpu(ordinal, spec, capacity, scratch, peers));
  auto backend = std::make_unique<cuda::CudaBackend>(std::move(setup));
  if (!peers.alone()) RETURN_IF_ERROR(backend->OpenCommunicator());
  return backend;
}

}  // namespace cistern
