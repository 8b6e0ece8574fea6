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
#include "common/model/buffer_sizes.h"
#include "common/model/memory/bands.h"
#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/attention/attention_check.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/matmul/multiplier.h"
#include "kernels/cuda/staging.h"
#include "tests/bench/cuda_read.h"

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

// So many sequences, each of which computes the last tokens of its context.
struct Load {
  int rows() const { return sequences * tokens; }
  int num_blocks() const { return sequences * BlocksFor(context); }
  std::string Name() const {
    return fmt::format("{} x {} tokens on {}", sequences, tokens, context);
  }

  int sequences = 1;
  int tokens = 1;
  int context = 1;
};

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
    Must(PrepareAttention(attention_, DType::kBf16, KvFormat::kBf16));
    std::vector<std::byte> host(kMiB);
    Must(multiplier_.UseOwnKernels(stream(), gpu_, DType::kBf16, host));
    CISTERN_CHECK(!multiplier_.rejected_hopper());
    const Band widest = {.rows = sizes_.vocab,
                         .cols = sizes_.mlp,
                         .format = StorageFormat::kQuantized,
                         .input_order = {.bytes = 1}};
    multiplier_.UseForQuantized(
        {gpu_, capacity_, Allocate(CudaBandScratchBytes(widest, capacity_))});
  }

  void Ceilings() {
    Report("ceiling: bandwidth", {.bytes = static_cast<double>(noise_.size())},
           [&] { ReadAll(stream(), noise_); });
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

  // The weights are noise, whose scales may be anything. That changes no kernel's work.
  void QuantizedMatMul(std::string_view name, QuantFormat format, int rows, int outputs,
                       int inputs) {
    format.span = std::min(format.span, inputs);
    Matrix weight = {
        .format = StorageFormat::kQuantized, .rows = outputs, .cols = inputs, .quant = format};
    // Packing no rows makes start-up's checks, and a path that they reject must not be timed.
    Must(multiplier_.PackQuantized(stream(), {}, /*first_row=*/0, weight));
    CISTERN_CHECK(multiplier_.quantized().warnings().empty());
    const int64_t bytes = PackedMatrixBytes(outputs, inputs, weight.format, format);
    const int count = Scaled(rows);
    Time(fmt::format("quantised matmul, {}, {} rows", name, rows),
         {static_cast<double>(bytes) + (2.0 * count * (inputs + outputs)),
          2.0 * count * outputs * inputs},
         [&] {
           weight.data = Fresh(bytes);
           Must(multiplier_.Run(stream(), Input(count, inputs), weight, /*bias=*/nullptr,
                                Output(count, outputs)));
         });
  }

  void Attention(Load load) {
    const std::string name = "attention, " + load.Name();
    load = Scaled(load);
    const BatchPlan plan = StageBatch(load);
    Time(name, WorkOfAttention(load),
         [&] { Attend(plan, Input(load.rows(), sizes_.qkv()), FreshPool(load)); });
  }

  void RowOps(int rows) {
    const auto named = [rows](const char* op) { return fmt::format("{}, {} rows", op, rows); };
    rows = Scaled(rows);
    Time(named("residual and norm"), {12.0 * rows * sizes_.hidden},
         [&] { Norm(Fresh(rows, sizes_.hidden, DType::kF32)); });
    Time(named("activation"), {6.0 * rows * sizes_.mlp}, [&] {
      Activate(stream(), Activation::kSilu, Fresh(rows, 2 * sizes_.mlp), Output(rows, sizes_.mlp));
    });
    const Load load = {1, rows, rows};
    const BatchPlan plan = StageBatch(load);
    Time(named("RoPE and KV write"), {4.0 * rows * sizes_.qkv()},
         [&] { Rotate(plan, Fresh(rows, sizes_.qkv()), FreshPool(load)); });
  }

  // Its ops overlap, so they take less together than they do alone.
  void Layer(Load load) {
    const std::string name = "whole layer, " + load.Name();
    load = Scaled(load);
    const BatchPlan plan = StageBatch(load);
    const int rows = load.rows();
    const int hidden = sizes_.hidden;
    const double weights = 1.0 * hidden * (sizes_.qkv() + hidden + (3 * sizes_.mlp));
    const Work attention = WorkOfAttention(load);
    const Tensor residual = {&floats_[floats_.size() / 2], DType::kF32, rows, hidden};
    Time(name, {attention.bytes + (2 * weights), attention.flops + (2 * rows * weights)}, [&] {
      const KvLayer kv = FreshPool(load);
      Norm(residual);
      Multiply(rows, sizes_.qkv(), hidden);
      const Tensor qkv = Output(rows, sizes_.qkv());
      Rotate(plan, qkv, kv);
      Attend(plan, qkv, kv);
      Multiply(rows, hidden, hidden);
      Norm(residual);
      Multiply(rows, 2 * sizes_.mlp, hidden);
      Activate(stream(), Activation::kSilu, Input(rows, 2 * sizes_.mlp), Output(rows, sizes_.mlp));
      Multiply(rows, hidden, sizes_.mlp);
    });
  }

  void Sample(std::string_view name, int rows, const SamplingRules& rules, bool masked = false) {
    const std::vector<SampleRow> requests(Scaled(rows), {.rules = rules});
    const int count = static_cast<int>(requests.size());
    const StagedStep staged = StageStep({.sample_requests = requests}, {.sampled = count});
    const uint32_t* const* masks = masked ? NoisyMasks(count) : nullptr;
    Time(fmt::format("sampling, {}, {} rows", name, rows), {4.0 * count * sizes_.vocab}, [&] {
      cuda::Sample(stream(), {{floats_.data(), DType::kF32, count, sizes_.vocab}, sizes_.vocab},
                   staged.views.sample_requests.data(), masks, /*pool_tokens=*/nullptr,
                   layout_.scores.In<float>(scratch_).data(), staged.views.sampled.data());
    });
  }

 private:
  using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

  cudaStream_t stream() const { return stream_.get(); }
  int Scaled(int count) const { return CeilDiv(count, sizes_.divisor); }
  Load Scaled(const Load& load) const {
    return {Scaled(load.sequences), Scaled(load.tokens), Scaled(load.context)};
  }

  Work WorkOfAttention(const Load& load) const {
    const double kv_numbers = 2.0 * load.sequences * load.context * sizes_.kv_heads * sizes_.head;
    const double queries = 1.0 * load.rows() * sizes_.hidden;
    return {(2 * kv_numbers) + (4 * queries),
            4 * queries * (load.context - ((load.tokens - 1) / 2.0))};
  }

  // Noise that no op has read for as long as possible.
  std::byte* Fresh(size_t bytes) {
    CISTERN_CHECK(bytes <= noise_.size());
    if (next_noise_ + bytes > noise_.size()) next_noise_ = 0;
    return &noise_[std::exchange(next_noise_, next_noise_ + RoundUp<size_t>(bytes, 4 * kKiB))];
  }

  Tensor Fresh(int rows, int cols, DType dtype = DType::kBf16) {
    return {Fresh(static_cast<size_t>(rows) * cols * BytesOf(dtype)), dtype, rows, cols};
  }

  KvLayer FreshPool(const Load& load) {
    return {Fresh(load.num_blocks(), 2 * kBlockSize * sizes_.kv_heads * sizes_.head).data,
            KvFormat::kBf16, sizes_.kv_heads, sizes_.head};
  }

  // Each allows about half of the tokens.
  const uint32_t* const* NoisyMasks(int count) {
    std::vector<const std::byte*> masks(count);
    for (const std::byte*& mask : masks) mask = Fresh(CeilDiv(sizes_.vocab, 8));
    const std::span<std::byte> list = Allocate(std::span(masks).size_bytes());
    Must(Upload(stream(), static_cast<const void*>(masks.data()), list.data(), list.size()));
    Must(Wait(stream()));
    return reinterpret_cast<const uint32_t* const*>(list.data());
  }

  Tensor Input(int rows, int cols) const { return {input_.data(), DType::kBf16, rows, cols}; }
  Tensor Output(int rows, int cols, DType dtype = DType::kBf16) const {
    return {output_.data(), dtype, rows, cols};
  }

  void Multiply(int rows, int outputs, int inputs, DType out_dtype = DType::kBf16) {
    const Tensor x = Input(rows, inputs);
    const Matrix weight = {Fresh(outputs, inputs).data, StorageFormat::kBf16, outputs, inputs};
    const Tensor out = Output(rows, outputs, out_dtype);
    Must(multiplier_.Run(stream(), x, weight, /*bias=*/nullptr, out));
  }

  void Attend(const BatchPlan& plan, Tensor qkv, const KvLayer& kv) {
    const Tensor out = {&output_[output_.size() / 2], DType::kBf16, qkv.rows, sizes_.hidden};
    cuda::Attention(stream(), attention_,
                    {.plan = plan,
                     .qkv = qkv,
                     .kv = kv,
                     .rules = {.scale = 1 / std::sqrt(static_cast<float>(sizes_.head))},
                     .partials = layout_.workspace.In<float>(scratch_).data(),
                     .out = out});
  }

  void Norm(Tensor residual) {
    const std::span scale(reinterpret_cast<float*>(floats_.data()), residual.cols);
    AddAndNorm(stream(), {Input(residual.rows, residual.cols)}, residual,
               {.epsilon = 1e-5F, .scale = scale}, Output(residual.rows, residual.cols));
  }

  void Rotate(const BatchPlan& plan, Tensor qkv, const KvLayer& kv) {
    RopeAndWriteKv(stream(), plan.places, {floats_.data(), DType::kF32, qkv.rows, sizes_.head}, qkv,
                   kv);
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
  BatchPlan StageBatch(const Load& load) {
    const auto [count, rows, context] = load;
    std::vector<BlockId> blocks(load.num_blocks());
    for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = BlockId(i);
    std::ranges::shuffle(blocks, std::mt19937(1));
    std::vector<BatchSequence> batch(count);
    for (int i = 0; i < count; ++i) {
      batch[i] = {i * rows, rows, context - rows, &blocks[ptrdiff_t{i} * BlocksFor(context)]};
    }
    return StageStep({.batch = batch}, {.rows = count * rows, .decodes = rows == 1}).plan;
  }

  void Time(const std::string& name, const Work& work, const auto& op) {
    const auto matches = [&](const std::string& part) {
      return name.find(part) != std::string::npos;
    };
    if (filters_.empty() || std::ranges::any_of(filters_, matches)) Report(name, work, op);
  }

  void Report(const std::string& name, const Work& work, const auto& op) {
    op();  // Whatever loads at its first launch must do so before the recording.
    // Short ops are repeated more, so that launching the graph adds little to each.
    const int repeats =
        sizes_.repeats * (work.bytes < 1e8 && work.flops < 1e10 ? sizes_.repeats : 1);
    const Graph graph = Must(Record(stream(), [&] {
      for (int i = 0; i < repeats; ++i) op();
      return Check(cudaGetLastError(), name);
    }));

    std::vector<double> microseconds(sizes_.rounds);
    for (double& each : microseconds) {
      const auto began = std::chrono::steady_clock::now();
      Must(Replay(stream(), graph));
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
                        .max_num_batched_tokens = Scaled(kMaxRows),
                        .activation_dtype = DType::kBf16};
  AttentionSpec heads_ = {.num_heads = sizes_.hidden / sizes_.head,
                          .num_kv_heads = sizes_.kv_heads,
                          .head_size = sizes_.head};
  CudaScratchLayout layout_ = LayOutCudaScratch({.vocab_size = sizes_.vocab}, capacity_);
  AttentionKernels attention_ = BestAttentionFor(gpu_, KvFormat::kBf16);
  CutRules cut_rules_ =
      CutRulesFor(attention_, heads_, gpu_.num_multiprocessors, layout_.workspace.bytes);
  Stream stream_ = Must(Create<Stream>("", cudaStreamCreateWithFlags, cudaStreamNonBlocking));
  std::span<std::byte> scratch_ = Allocate(layout_.size_bytes());
  std::span<std::byte> noise_ = AllocateNoise<__nv_bfloat16>(sizes_.noise_bytes, 1);
  std::span<std::byte> input_ = AllocateNoise<__nv_bfloat16>(sizes_.noise_bytes / 16, 1);
  std::span<std::byte> floats_ = AllocateNoise<float>(sizes_.noise_bytes / 16, 2);
  std::span<std::byte> output_ = Allocate(sizes_.noise_bytes / 8);
  size_t next_noise_ = 0;
  Multiplier multiplier_ =
      Must(Multiplier::Open(layout_.workspace.In(scratch_), /*batch_invariant=*/false));
};

constexpr Load kSingleRows[] = {{1, 1, 256},   {1, 1, 4000},  {1, 1, 32000}, {32, 1, 256},
                                {256, 1, 256}, {16, 1, 1000}, {64, 1, 4000}};
constexpr Load kChunks[] = {{1, 4, 32000},   {1, 16, 32000},  {1, 200, 32000}, {16, 128, 128},
                            {1, 2048, 2048}, {1, 8192, 8192}, {1, 2048, 32000}};
constexpr Load kLayers[] = {{1, 1, 256},  {1, 1, 4000}, {8, 1, 256},   {16, 1, 256},
                            {32, 1, 256}, {64, 1, 256}, {256, 1, 256}, {1, 2048, 2048}};

constexpr std::pair<std::string_view, QuantFormat> kQuantFormats[] = {
    {"AWQ", {.code = CodeType::kInt4, .span = 128, .offset = OffsetType::kZeroPoint}},
    {"Q4_K",
     {.code = CodeType::kInt4, .span = 256, .has_steps = true, .offset = OffsetType::kMinimum}},
    {"IQ4_XS", {.code = CodeType::kTable4, .span = 256, .has_steps = true}},
    {"Q5_0", {.code = CodeType::kInt5}},
    {"Q6_K", {.code = CodeType::kInt6, .span = 256, .has_steps = true}},
    {"Q8_0", {.code = CodeType::kInt8}},
    {"FP8", {.code = CodeType::kFp8, .span = 1 << 20, .scale_type = DType::kF32}}};

// 64 rows are the most for the fused kernel, and 72 the fewest for unpacking.
void TimeQuantized(const Sizes& sizes, Bench& bench) {
  for (const auto& [name, format] : kQuantFormats) {
    for (const int rows : {1, 16, 32, 64, 72, 256, 2048}) {
      bench.QuantizedMatMul(fmt::format("{}, gate and up", name), format, rows, 2 * sizes.mlp,
                            sizes.hidden);
      bench.QuantizedMatMul(fmt::format("{}, down", name), format, rows, sizes.hidden, sizes.mlp);
    }
  }
}

void TimeAll(const Sizes& sizes, std::vector<std::string> filters) {
  Bench bench(sizes, std::move(filters));
  bench.Ceilings();
  for (const int rows : {1, 16, 32, 64, 256, 2048}) {
    bench.MatMul("QKV", rows, sizes.qkv(), sizes.hidden);
    bench.MatMul("attention out", rows, sizes.hidden, sizes.hidden);
    bench.MatMul("gate and up", rows, 2 * sizes.mlp, sizes.hidden);
    bench.MatMul("down", rows, sizes.hidden, sizes.mlp);
  }
  for (const int rows : {1, 256})
    bench.MatMul("head", rows, sizes.vocab, sizes.hidden, DType::kF32);
  TimeQuantized(sizes, bench);

  for (const Load& load : kSingleRows) bench.Attention(load);
  for (const Load& load : kChunks) bench.Attention(load);
  for (const Load& load : kLayers) bench.Layer(load);
  for (const int rows : {1, 256, 2048}) bench.RowOps(rows);
  for (const int rows : {1, 128}) {
    bench.Sample("greedy", rows, {.temperature = 0});
    bench.Sample("temperature", rows, {.temperature = 0.7F});
    bench.Sample("top-p", rows, {.top_p = 0.9F});
    bench.Sample("top-k and top-p", rows, {.top_k = 50, .top_p = 0.9F});
    bench.Sample("masked, temperature", rows, {.temperature = 0.7F}, /*masked=*/true);
    bench.Sample("masked, top-k and top-p", rows, {.top_k = 50, .top_p = 0.9F}, /*masked=*/true);
  }
}

}  // namespace
}  // namespace cistern::cuda

int main(int argc, char** argv) {
  std::vector<std::string> filters(argv + 1, argv + argc);
  const bool toy = std::erase(filters, "--toy") > 0;
  cistern::cuda::TimeAll(toy ? cistern::cuda::kToy : cistern::cuda::Sizes(), std::move(filters));
}
