// Times the CUDA back end's ops at Llama-3.1-8B's shapes, and the two ceilings that bound them.
//
//   cuda_ops_bench [--toy] [FILTER...]
//
// Prints a line of JSON for each op whose name has a filter in it: its time, and the least that it
// must move and multiply. An op is repeated in a graph, each time on other weights or keys, so that
// these come from memory as they do in a step. --toy has sizes that the simulator can afford.
#include <cuda_bf16.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "common/check.h"
#include "common/model/cuda_memory.h"
#include "kernels/cuda/attention_check.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {
namespace {

struct Sizes {
  int qkv() const { return hidden + (2 * kv_heads * head); }

  int hidden = 4096;
  int mlp = 14336;
  int vocab = 128256;
  int kv_heads = 8;
  int head = 128;
  int64_t noise_bytes = 4 * kGiB;
  int divisor = 1;  // Of every count of rows and tokens.
  int repeats = 16;
  int rounds = 5;
};

constexpr Sizes kToy = {128, 128, 512, 1, 64, 8 * kMiB, 128, 1, 1};
constexpr int kMaxRows = 8192;

struct Work {
  double bytes = 0;
  double flops = 0;
};

void Must(const absl::Status& status) {
  if (status.ok()) return;
  fmt::print(stderr, "cuda_ops_bench: {}\n", MessageOf(status));
  std::exit(1);
}

void Must(cudaError_t error) { Must(Check(error, "CUDA failed")); }

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// The memory lasts as long as the process.
std::span<std::byte> Allocate(size_t bytes) {
  void* data = nullptr;
  Must(cudaMalloc(&data, bytes));
  return {static_cast<std::byte*>(data), bytes};
}

// Normally distributed numbers. Zeros would take less power, and so less time.
template <typename T>
std::span<std::byte> AllocateNoise(size_t bytes, float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<T> numbers(std::min<size_t>(bytes, 4 * kMiB) / sizeof(T));
  std::ranges::generate(numbers, [&] { return T(normal(random)); });
  const std::span<std::byte> noise = Allocate(bytes);
  size_t filled = numbers.size() * sizeof(T);
  Must(cudaMemcpy(noise.data(), numbers.data(), filled, cudaMemcpyHostToDevice));
  for (; filled < bytes; filled *= 2) {
    Must(cudaMemcpy(&noise[filled], noise.data(), std::min(filled, bytes - filled),
                    cudaMemcpyDeviceToDevice));
  }
  Must(cudaDeviceSynchronize());
  return noise;
}

class Bench {
 public:
  Bench(const Sizes& sizes, std::vector<std::string> filters)
      : sizes_(sizes), filters_(std::move(filters)) {
    Must(PrepareAttention(attention_, DType::kBf16));
    if (auto* e = getenv("MINP")) cut_rules_.decode.min_piece_tokens = atoi(e);
    if (auto* e = getenv("RES")) cut_rules_.decode.resident_blocks = 132 * atoi(e);
    if (auto* e = getenv("WAVES")) cut_rules_.decode.max_waves = atoi(e);
  }

  void Ceilings() {
    const size_t bytes = noise_.size() / 4;
    const std::span<std::byte> copy = Allocate(bytes);
    Report("ceiling: bandwidth", {.bytes = 2.0 * static_cast<double>(bytes)}, [&] {
      Must(cudaMemcpyAsync(copy.data(), Fresh(bytes), bytes, cudaMemcpyDeviceToDevice, stream()));
    });
    const int side = Scaled(kMaxRows);
    Report("ceiling: matmul", {.flops = 2 * std::pow(side, 3)},
           [&] { Multiply(side, side, side, DType::kBf16); });
  }

  void MatMul(std::string_view name, int rows, int outputs, int inputs,
              DType out_dtype = DType::kBf16) {
    const double scaled = Scaled(rows);
    Time(fmt::format("matmul, {}, {} rows", name, rows),
         {(2 * (scaled + outputs) * inputs) + (scaled * outputs * BytesOf(out_dtype)),
          2 * scaled * outputs * inputs},
         [&] { Multiply(Scaled(rows), outputs, inputs, out_dtype); });
  }

  // Each sequence computes the last rows of its context.
  void Attention(int count, int rows, int context) {
    const std::string name = fmt::format("attention, {} x {} tokens on {}", count, rows, context);
    count = Scaled(count), rows = Scaled(rows), context = Scaled(context);
    const BatchPlan plan = StageBatch(count, rows, context);
    const double kv_bytes = 4.0 * count * context * sizes_.kv_heads * sizes_.head;
    const double queries = 1.0 * count * rows * sizes_.hidden;
    Time(name, {kv_bytes + (4 * queries), 4 * queries * (context - ((rows - 1) / 2.0))}, [&] {
      cuda::Attention(stream(), attention_,
                      {.plan = plan,
                       .qkv = Input(count * rows, sizes_.qkv()),
                       .kv = FreshPool(count * BlocksFor(context)),
                       .rules = {.scale = 1 / std::sqrt(1.0F * sizes_.head)},
                       .batch_invariant = getenv("HDEC") != nullptr,
                       .partials = layout_.workspace.In<float>(scratch_).data(),
                       .out = Output(count * rows, sizes_.hidden)});
    });
  }

  void RowOps(int rows) {
    const auto named = [rows](const char* op) { return fmt::format("{}, {} rows", op, rows); };
    rows = Scaled(rows);
    const int hidden = sizes_.hidden;
    const auto scale = std::span(reinterpret_cast<float*>(floats_.data()), hidden);
    Time(named("residual and norm"), {12.0 * rows * hidden}, [&] {
      AddAndNorm(stream(), {Input(rows, hidden)}, Fresh(rows, hidden, DType::kF32),
                 {.epsilon = 1e-5F, .scale = scale}, Output(rows, hidden));
    });
    Time(named("activation"), {6.0 * rows * sizes_.mlp}, [&] {
      Activate(stream(), Activation::kSilu, Fresh(rows, 2 * sizes_.mlp), Output(rows, sizes_.mlp));
    });
    const BatchPlan plan = StageBatch(1, rows, rows);
    Time(named("RoPE and KV write"), {4.0 * rows * sizes_.qkv()}, [&] {
      RopeAndWriteKv(stream(), plan.places, {floats_.data(), DType::kF32, rows, sizes_.head},
                     Fresh(rows, sizes_.qkv()), FreshPool(BlocksFor(rows)));
    });
  }

  void Sample(std::string_view name, int rows, const SamplingRules& rules) {
    const std::vector<SampleRow> requests(Scaled(rows), {.rules = rules});
    const int count = static_cast<int>(requests.size());
    const StagedStep staged = StageStep({.sample_requests = requests}, {.sampled = count});
    Time(fmt::format("sampling, {}, {} rows", name, rows), {4.0 * count * sizes_.vocab}, [&] {
      cuda::Sample(stream(), {{floats_.data(), DType::kF32, count, sizes_.vocab}, sizes_.vocab},
                   staged.views.sample_requests.data(), /*pool_tokens=*/nullptr,
                   {layout_.scores.In<float>(scratch_).data(),
                    layout_.token_counts.In<int>(scratch_).data()},
                   staged.views.sampled.data());
    });
  }

 private:
  using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
  using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  cudaStream_t stream() const { return stream_.get(); }
  int Scaled(int count) const { return CeilDiv(count, sizes_.divisor); }

  // Noise that no op has read for as long as possible.
  std::byte* Fresh(size_t bytes) {
    CISTERN_CHECK(bytes <= noise_.size());
    if (next_noise_ + bytes > noise_.size()) next_noise_ = 0;
    return &noise_[std::exchange(next_noise_, next_noise_ + RoundUp<size_t>(bytes, 4 * kKiB))];
  }

  Tensor Fresh(int rows, int cols, DType dtype = DType::kBf16) {
    return {Fresh(static_cast<size_t>(rows) * cols * BytesOf(dtype)), dtype, rows, cols};
  }

  KvLayer FreshPool(int num_blocks) {
    return {Fresh(num_blocks, 2 * kBlockSize * sizes_.kv_heads * sizes_.head).data, DType::kBf16,
            sizes_.kv_heads, sizes_.head};
  }

  Tensor Input(int rows, int cols) const { return {input_.data(), DType::kBf16, rows, cols}; }
  Tensor Output(int rows, int cols, DType dtype = DType::kBf16) const {
    return {output_.data(), dtype, rows, cols};
  }

  void Multiply(int rows, int outputs, int inputs, DType out_dtype) {
    Must(matmuls_.Run(stream(), Input(rows, inputs),
                      {Fresh(outputs, inputs).data, DType::kBf16, outputs, inputs},
                      Output(rows, outputs, out_dtype)));
  }

  StagedStep StageStep(const StepViews& step, const StepShape& shape) {
    std::vector<std::byte> host(layout_.step_inputs.bytes);
    const Mirror inputs = {host, layout_.step_inputs.In(scratch_).data()};
    const StagedStep staged =
        Stage(step, shape, cut_rules_, inputs, {host, layout_.step_outputs.In(scratch_).data()});
    Must(Upload(stream(), host.data(), inputs.device, staged.input_bytes));
    Must(Wait(stream()));
    return staged;
  }

  // In shuffled blocks.
  BatchPlan StageBatch(int count, int rows, int context) {
    std::vector<BlockId> blocks(static_cast<size_t>(count) * BlocksFor(context));
    for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = BlockId(i);
    std::ranges::shuffle(blocks, std::mt19937(1));
    std::vector<BatchSequence> batch(count);
    for (int i = 0; i < count; ++i) {
      batch[i] = {i * rows, rows, context - rows, &blocks[ptrdiff_t{i} * BlocksFor(context)]};
    }
    return StageStep({.batch = batch}, {.rows = count * rows, .decodes = rows == 1}).plan;
  }

  void Time(const std::string& name, const Work& work, const auto& op) {
    const auto matches = [&](const std::string& part) { return name.find(part) != name.npos; };
    if (filters_.empty() || std::ranges::any_of(filters_, matches)) Report(name, work, op);
  }

  void Report(const std::string& name, const Work& work, const auto& op) {
    op();  // Whatever loads at its first launch must do so before the recording.
    Must(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal));
    // Short ops are repeated more, so that launching the graph adds little to each.
    const int repeats = sizes_.repeats * (work.bytes + work.flops < 1e8 ? sizes_.repeats : 1);
    for (int i = 0; i < repeats; ++i) op();
    cudaGraph_t recording = nullptr;
    Must(cudaStreamEndCapture(stream(), &recording));
    const Graph graph = Must(Create<Graph>(name, cudaGraphInstantiateWithFlags, recording, 0));
    Must(cudaGraphDestroy(recording));

    std::vector<double> microseconds(sizes_.rounds);
    for (double& each : microseconds) {
      const auto began = std::chrono::steady_clock::now();
      Must(cudaGraphLaunch(graph.get(), stream()));
      Must(Wait(stream()));
      const auto took = std::chrono::steady_clock::now() - began;
      each = std::chrono::duration<double, std::micro>(took).count() / repeats;
    }
    std::ranges::sort(microseconds);
    const nlohmann::ordered_json line = {{"op", name},
                                         {"microseconds", microseconds[microseconds.size() / 2]},
                                         {"bytes", work.bytes},
                                         {"flops", work.flops}};
    fmt::print("{}\n", line.dump());
    std::fflush(stdout);
  }

  Sizes sizes_;
  std::vector<std::string> filters_;
  Gpu gpu_ = Must(OpenGpu(0));
  Capacity capacity_ = {.max_model_len = Scaled(32768),
                        .max_num_seqs = 256,
                        .max_num_batched_tokens = Scaled(kMaxRows)};
  ModelSpec spec_ = {.vocab_size = sizes_.vocab,
                     .num_heads = sizes_.hidden / sizes_.head,
                     .num_kv_heads = sizes_.kv_heads,
                     .head_size = sizes_.head};
  CudaScratchLayout layout_ = LayOutCudaScratch(spec_, capacity_);
  AttentionKernels attention_ =
      getenv("PORTABLE") ? AttentionKernels::kPortable : BestAttentionFor(gpu_);
  CutRules cut_rules_ =
      CutRulesFor(attention_, spec_, gpu_.num_multiprocessors, layout_.workspace.bytes);
  Stream stream_ = Must(Create<Stream>("", cudaStreamCreateWithFlags, cudaStreamNonBlocking));
  std::span<std::byte> scratch_ = Allocate(layout_.size_bytes());
  std::span<std::byte> noise_ = AllocateNoise<__nv_bfloat16>(sizes_.noise_bytes, 1);
  std::span<std::byte> input_ = AllocateNoise<__nv_bfloat16>(sizes_.noise_bytes / 16, 1);
  std::span<std::byte> floats_ = AllocateNoise<float>(sizes_.noise_bytes / 16, 2);
  std::span<std::byte> output_ = Allocate(sizes_.noise_bytes / 8);
  size_t next_noise_ = 0;
  MatMuls matmuls_ = Must(MatMuls::Open(layout_.workspace.In(scratch_), /*batch_invariant=*/false));
};

void TimeAll(const Sizes& sizes, std::vector<std::string> filters) {
  Bench bench(sizes, std::move(filters));
  bench.Ceilings();
  for (const int rows : {1, 32, 256, 2048}) {
    bench.MatMul("QKV", rows, sizes.qkv(), sizes.hidden);
    bench.MatMul("attention out", rows, sizes.hidden, sizes.hidden);
    bench.MatMul("gate and up", rows, 2 * sizes.mlp, sizes.hidden);
    bench.MatMul("down", rows, sizes.hidden, sizes.mlp);
  }
  for (const int rows : {1, 128})
    bench.MatMul("head", rows, sizes.vocab, sizes.hidden, DType::kF32);

  for (const auto [count, rows, context] :
       std::initializer_list<std::array<int, 3>>{{1, 1, 256},
                                                 {1, 1, 4000},
                                                 {1, 1, 32000},
                                                 {32, 1, 256},
                                                 {256, 1, 256},
                                                 {16, 1, 1000},
                                                 {64, 1, 4000},
                                                 {1, 4, 32000},
                                                 {1, 16, 32000},
                                                 {1, 200, 32000},
                                                 {16, 128, 128},
                                                 {1, 2048, 2048},
                                                 {1, 8192, 8192},
                                                 {1, 2048, 32000}}) {
    bench.Attention(count, rows, context);
  }
  for (const int rows : {1, 256, 2048}) bench.RowOps(rows);
  for (const int rows : {1, 128}) {
    bench.Sample("greedy", rows, {.temperature = 0});
    bench.Sample("temperature", rows, {.temperature = 0.7F});
    bench.Sample("top-p", rows, {.top_p = 0.9F});
    bench.Sample("top-k and top-p", rows, {.top_k = 50, .top_p = 0.9F});
  }
}

}  // namespace
}  // namespace cistern::cuda

int main(int argc, char** argv) {
  std::vector<std::string> filters(argv + 1, argv + argc);
  const bool toy = std::erase(filters, "--toy") > 0;
  cistern::cuda::TimeAll(toy ? cistern::cuda::kToy : cistern::cuda::Sizes(), std::move(filters));
}
