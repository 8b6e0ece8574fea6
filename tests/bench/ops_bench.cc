// Times the CPU back end's ops at SmolLM2-135M's shapes, on all cores. Each op goes through all 30
// layers, so that weights and keys come from memory as they do in a step. Compare the bytes and
// flops counters with what machine_ceilings prints. CISTERN_DTYPE=float32 does what --dtype does,
// and CISTERN_KV_CACHE_DTYPE=int8 or fp8 what --kv-cache-dtype does.
#include <benchmark/benchmark.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "common/capacity.h"
#include "common/check.h"
#include "common/model/buffer_sizes.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/row_masks.h"
#include "tests/kernels/test_masks.h"

namespace cistern {
namespace {

constexpr int kLayers = 30;
constexpr int kHidden = 576;
constexpr int kKvHeads = 3;
constexpr int kHeadSize = 64;
constexpr int kQkv = kHidden + (2 * kKvHeads * kHeadSize);
constexpr int kMlp = 1536;
constexpr int kVocab = 49152;
constexpr int kLargeVocab = 151936;

CpuArithmetic Arithmetic() {
  const char* dtype = std::getenv("CISTERN_DTYPE");
  const bool f32 = dtype != nullptr && std::string_view(dtype) == "float32";
  return f32 ? CpuArithmetic::kF32 : CpuArithmetic::kInt8;
}

KvFormat PoolFormat() {
  const char* dtype = std::getenv("CISTERN_KV_CACHE_DTYPE");
  const std::string_view name = dtype == nullptr ? "" : dtype;
  if (name == "int8") return KvFormat::kInt8;
  return name == "fp8" ? KvFormat::kFp8 : KvFormat::kF16;
}

// A back end, and random operands on huge pages, as in a worker's arena.
class Bench {
 public:
  Bench() : memory_(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, kMapFlags, -1, 0)) {
    CISTERN_CHECK(memory_ != MAP_FAILED);
    madvise(memory_, kBytes, MADV_HUGEPAGE);
    const int num_threads = static_cast<int>(std::thread::hardware_concurrency());
    backend_ = MakeCpuBackend({.num_threads = num_threads, .cpu_arithmetic = Arithmetic()},
                              Take<std::byte>(num_threads * ThreadScratchBytes(kLargeVocab)));
  }
  ~Bench() { munmap(memory_, kBytes); }
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;

  Backend& backend() { return *backend_; }

  template <typename T>
  std::span<T> Take(size_t count) {
    std::byte* start = static_cast<std::byte*>(memory_) + used_bytes_;
    used_bytes_ += RoundUp<size_t>(count * sizeof(T), 64);
    CISTERN_CHECK(used_bytes_ <= kBytes);
    return {reinterpret_cast<T*>(start), count};
  }

  Tensor RandomTensor(int rows, int cols) {
    const std::span<float> values = Take<float>(static_cast<size_t>(rows) * cols);
    std::ranges::generate(values,
                          [&] { return std::uniform_real_distribution(-1.F, 1.F)(random_); });
    return {.data = std::as_writable_bytes(values).data(), .rows = rows, .cols = cols};
  }

  // Any bytes are valid codes and steps, and these are also small scales.
  Matrix RandomMatrix(int rows, int cols, const std::optional<QuantFormat>& quant = {}) {
    if (quant) {
      const int64_t num_bytes = PackedMatrixBytes(rows, cols, StorageFormat::kQuantized, *quant);
      return {.data = RandomHalves(num_bytes, 0x2000),
              .format = StorageFormat::kQuantized,
              .rows = rows,
              .cols = cols,
              .quant = *quant};
    }
    return {.data = RandomHalves(PackedMatrixBytes(rows, cols, StorageFormat::kBf16), 0x3E00),
            .rows = rows,
            .cols = cols};
  }

  KvLayer RandomKv(int num_blocks, int head_size) {
    const int64_t num_bytes =
        int64_t{num_blocks} * 2 * kKvHeads * kBlockSize * HeadBytes(PoolFormat(), head_size);
    // As E4M3 codes, none of these bytes is subnormal, and nor is any that a back end writes.
    return {.data = RandomHalves(num_bytes, PoolFormat() == KvFormat::kFp8 ? 0x3808 : 0x3800),
            .format = backend_->KvFormatFor(PoolFormat(), head_size),
            .num_kv_heads = kKvHeads,
            .head_size = head_size};
  }

  std::mt19937_64& random() { return random_; }

 private:
  static constexpr size_t kBytes = 2 * kGiB;
  static constexpr int kMapFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  // 16-bit numbers near `magnitude`, with random signs and low bits.
  std::byte* RandomHalves(int64_t num_bytes, uint64_t magnitude) {
    constexpr uint64_t kEachHalf = 0x0001000100010001;
    const std::span<uint64_t> words = Take<uint64_t>(num_bytes / sizeof(uint64_t));
    for (uint64_t& word : words)
      word = (random_() & (0x80FF * kEachHalf)) | (magnitude * kEachHalf);
    return std::as_writable_bytes(words).data();
  }

  void* memory_;
  size_t used_bytes_ = 0;
  std::mt19937_64 random_{1};
  std::unique_ptr<Backend> backend_;
};

int Argument(const benchmark::State& state, int index) {
  return static_cast<int>(state.range(index));
}

void Report(benchmark::State& state, double bytes, double flops) {
  state.counters["bytes"] = {bytes, benchmark::Counter::kIsIterationInvariantRate};
  state.counters["flops"] = {flops, benchmark::Counter::kIsIterationInvariantRate};
}

// The four products of each layer.
void MatMul(benchmark::State& state, std::optional<QuantFormat> quant) {
  const int rows = Argument(state, 0);
  Bench bench;
  std::vector<Matrix> weights;
  double num_weights = 0;
  int64_t num_bytes = 0;
  for (int layer = 0; layer < kLayers; ++layer) {
    for (const auto& [outputs, inputs] : {std::pair(kQkv, kHidden), std::pair(kHidden, kHidden),
                                          std::pair(2 * kMlp, kHidden), std::pair(kHidden, kMlp)}) {
      weights.push_back(bench.RandomMatrix(outputs, inputs, quant));
      num_bytes += PackedMatrixBytes(outputs, inputs, weights.back().format, weights.back().quant);
      num_weights += outputs * inputs;
    }
  }
  std::byte* x = bench.RandomTensor(rows, kMlp).data;
  std::byte* out = bench.RandomTensor(rows, 2 * kMlp).data;
  while (state.KeepRunning()) {
    for (const Matrix& weight : weights) {
      bench.backend().MatMul({.data = x, .rows = rows, .cols = weight.cols}, weight, /*bias=*/{},
                             {.data = out, .rows = rows, .cols = weight.rows});
    }
  }
  Report(state, static_cast<double>(num_bytes), 2 * num_weights * rows);
}

// Each sequence computes the last rows of its context, which lies in shuffled blocks.
void Attention(benchmark::State& state) {
  const int num_sequences = Argument(state, 0);
  const int rows = Argument(state, 1);
  const int context = Argument(state, 2);
  const int head_size = Argument(state, 3);
  const int query_cols = kHidden / kHeadSize * head_size;
  const int table_size = CeilDiv(context, kBlockSize);
  Bench bench;
  std::vector<BlockId> blocks(static_cast<size_t>(num_sequences) * table_size);
  for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = BlockId(i);
  std::ranges::shuffle(blocks, bench.random());
  std::vector<BatchSequence> batch(num_sequences);
  for (int i = 0; i < num_sequences; ++i) {
    batch[i] = {.first_row = i * rows,
                .num_rows = rows,
                .position = context - rows,
                .block_table = &blocks[static_cast<size_t>(i) * table_size]};
  }
  std::vector<KvLayer> layers(kLayers);
  for (KvLayer& kv : layers) kv = bench.RandomKv(num_sequences * table_size, head_size);
  const Tensor qkv = bench.RandomTensor(num_sequences * rows, kQkv / kHeadSize * head_size);
  const Tensor out = bench.RandomTensor(qkv.rows, query_cols);
  while (state.KeepRunning()) {
    for (const KvLayer& kv : layers) {
      bench.backend().Attention(batch, qkv, kv, {.scale = 0.125F}, out);
    }
  }
  const auto head_bytes = static_cast<double>(HeadBytes(PoolFormat(), head_size));
  Report(state, 2 * head_bytes * kLayers * num_sequences * context * kKvHeads,
         4.0 * kLayers * out.rows * (context - ((rows - 1) / 2.0)) * query_cols);
}

// The two norms, the rotation and the activation of each layer.
void RowOps(benchmark::State& state) {
  const int rows = Argument(state, 0);
  Bench bench;
  std::vector<BlockId> blocks(CeilDiv(rows, kBlockSize));
  for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = BlockId(i);
  const std::vector<BatchSequence> batch = {{.num_rows = rows, .block_table = blocks.data()}};
  const KvLayer kv = bench.RandomKv(static_cast<int>(blocks.size()), kHeadSize);
  const std::vector<float> ones(kHidden, 1);
  const Tensor delta = bench.RandomTensor(rows, kHidden);
  const Tensor residual = bench.RandomTensor(rows, kHidden);
  const Tensor normed = bench.RandomTensor(rows, kHidden);
  const Tensor angles = bench.RandomTensor(rows, kHeadSize);
  const Tensor qkv = bench.RandomTensor(rows, kQkv);
  const Tensor gate_up = bench.RandomTensor(rows, 2 * kMlp);
  const Tensor activated = bench.RandomTensor(rows, kMlp);
  const Norm norm = {.epsilon = 1e-5F, .scale = ones};
  Backend& backend = bench.backend();
  while (state.KeepRunning()) {
    backend.RotaryAngles(batch, std::span(ones).first(kHeadSize / 2), /*magnitude=*/1, angles);
    for (int layer = 0; layer < kLayers; ++layer) {
      backend.AddAndNorm({.values = delta}, residual, norm, normed);
      backend.RopeAndWriteKv(batch, angles, qkv, kv);
      backend.AddAndNorm({.values = delta}, residual, norm, normed);
      backend.Activate(Activation::kSilu, gate_up, activated);
    }
  }
}

void Score(benchmark::State& state) {
  Bench bench;
  const Tensor x = bench.RandomTensor(Argument(state, 0), Argument(state, 1));
  const Matrix head = bench.RandomMatrix(Argument(state, 2), x.cols);
  const std::vector<ScoreRow> rows(x.rows, {.num_top = Argument(state, 3)});
  const std::span<float> tile = bench.Take<float>(LogitsTileFloats(head.rows));
  std::vector<RowLogprobs> out(x.rows);
  while (state.KeepRunning()) bench.backend().Score(x, head, rows, tile, out);
  Report(state, 2.0 * head.rows * head.cols, 2.0 * head.rows * head.cols * x.rows);
}

// With one input, the head's product all but vanishes and leaves the cost of the draw. Every row
// has a mask of `num_allowed` scattered tokens, unless that is zero.
void Sample(benchmark::State& state, SamplingRules rules, int num_allowed) {
  Bench bench;
  const Tensor x = bench.RandomTensor(Argument(state, 0), Argument(state, 1));
  const Matrix head = bench.RandomMatrix(kVocab, x.cols);
  const std::vector<SampleRow> rows(x.rows, {.rules = rules});
  const std::span<float> tile = bench.Take<float>(LogitsTileFloats(kVocab));
  std::vector<RowLogprobs> out(x.rows);

  std::vector<TokenId> allowed(kVocab);
  std::iota(allowed.begin(), allowed.end(), 0);
  std::ranges::shuffle(allowed, std::mt19937(1));
  allowed.resize(num_allowed);
  std::vector<int> requests(x.rows);
  std::iota(requests.begin(), requests.end(), 0);
  const std::vector<TokenMask> each(x.rows, MaskOf(allowed, kVocab));
  const auto await = [&] { return std::span(each); };
  const RowMasks masks = {.requests = requests, .await = await};

  const auto sample = [&](const StepViews& /*step*/) {
    bench.backend().Sample(x, head, rows, /*pool_tokens=*/{}, tile, out);
  };
  while (state.KeepRunning()) {
    CISTERN_CHECK(bench.backend().Run({.masks = num_allowed == 0 ? nullptr : &masks}, sample).ok());
  }
  Report(state, 2.0 * kVocab * x.cols, 2.0 * kVocab * x.cols * x.rows);
}

void Register(const char* name, const std::vector<std::string>& argument_names,
              const std::vector<std::vector<int64_t>>& cases, auto function, auto... extra) {
  auto* family = benchmark::RegisterBenchmark(name, function, extra...);
  family->ArgNames(argument_names)->UseRealTime()->Unit(benchmark::kMillisecond);
  for (const std::vector<int64_t>& arguments : cases) family->Args(arguments);
}

void RegisterAll() {
  Register("MatMul", {"rows"}, {{1}, {2}, {3}, {4}, {8}, {16}, {64}, {512}}, MatMul, std::nullopt);
  using enum CodeType;
  for (const auto& [name, quant] : std::initializer_list<std::pair<const char*, QuantFormat>>{
           {"MatMul/Q8_0", {.code = kInt8}},
           {"MatMul/Q4_0", {.code = kInt4}},
           {"MatMul/Q4_K",
            {.code = kInt4, .span = 256, .has_steps = true, .offset = OffsetType::kMinimum}},
           {"MatMul/Q6_K", {.code = kInt6, .span = 256, .has_steps = true}},
           {"MatMul/FP8", {.code = kFp8, .span = 128}}}) {
    Register(name, {"rows"}, {{1}, {4}, {16}, {512}}, MatMul, quant);
  }
  Register("Attention", {"sequences", "rows", "context", "head"},
           {{1, 1, 512, 64},
            {1, 1, 4096, 64},
            {1, 1, 4096, 128},
            {16, 1, 512, 64},
            {1, 512, 512, 64},
            {1, 128, 4096, 64},
            {1, 128, 9000, 32}},
           Attention);
  Register("RowOps", {"rows"}, {{1}, {16}, {512}}, RowOps);
  Register("Score", {"rows", "hidden", "vocab", "top"},
           {{256, kHidden, kVocab, 0}, {256, 128, kLargeVocab, 0}, {256, 128, kLargeVocab, 20}},
           Score);
  const std::vector<std::string> names = {"rows", "hidden"};
  const std::vector<std::vector<int64_t>> cases = {{1, 1}, {1, kHidden}, {16, kHidden}};
  Register("Sample/greedy", names, cases, Sample, SamplingRules{.temperature = 0}, 0);
  Register("Sample/temperature", names, cases, Sample, SamplingRules{.temperature = 0.7F}, 0);
  Register("Sample/top_p", names, cases, Sample, SamplingRules{.top_p = 0.9F}, 0);
  Register("Sample/top_k_top_p", names, cases, Sample, SamplingRules{.top_k = 50, .top_p = 0.9F},
           0);
  Register("Sample/top_p_dense_mask", names, cases, Sample, SamplingRules{.top_p = 0.9F},
           kVocab * 9 / 10);
  Register("Sample/top_p_sparse_mask", names, cases, Sample, SamplingRules{.top_p = 0.9F}, 50);
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  cistern::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
