#include "tests/kernels/backend_fixture.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "common/model/buffer_sizes.h"

namespace cistern {
namespace {

constexpr std::byte kNanByte{0xFF};

// Room that nothing may read before writing it. The simulator reports that only if it stays unset.
void Spoil(std::span<std::byte> room) {
  if (!test_device::IsSimulated()) test_device::Fill(room, kNanByte);
}

}  // namespace

void PrintTo(const BackendKind& kind, std::ostream* out) { *out << kind.name; }

int Affordable(int count, int small_count) {
  const bool is_slow = test_device::IsSimulated() || std::getenv("CISTERN_SMALL_TESTS") != nullptr;
  return is_slow ? small_count : count;
}

BackendTest::BackendTest()
    : random_(1),
      spec_{.vocab_size = kMaxTestVocabSize,
            .hidden_size = 8208,
            .layers = {{.mixer = {.num_heads = 40, .num_kv_heads = 4, .head_size = 256},
                        .feed_forward = {.intermediate_size = 4104}}}},
      capacity_{.num_blocks = 8192,
                .max_model_len = 65536,
                .max_num_seqs = 320,
                .max_num_batched_tokens = 4096,
                .num_threads = 2,
                .activation_dtype = operand_dtype(),
                .kv_format = KvFormatOf(GetParam().kv_dtypes.front()),
                .device = GetParam().device,
                .cpu_arithmetic = GetParam().cpu_arithmetic,
                .cuda = {.library_bytes = 4 * kGiB, .host_library_bytes = 4 * kGiB},
                .takes_masks = true} {}

HostTensor BackendTest::AsMultiplied(HostTensor x, DType weights) {
  const bool rounded = GetParam().cpu_arithmetic != CpuArithmetic::kF32 &&
                       weights == DType::kBf16 && x.cols % 2 == 0;
  if (rounded) x.values = HostTensor::Of(x.rows, x.values, DType::kBf16).values;
  return x;
}

Backend& BackendTest::backend() {
  if (backend_ == nullptr || spec_ != backend_spec_ || capacity_ != backend_capacity_) {
    backend_.reset();
    const size_t num_bytes = test_device::ScratchBytes(spec_, capacity_);
    scratch_.reset(test_device::Allocate(num_bytes));
    const std::span scratch(scratch_.get(), num_bytes);
    Spoil(scratch);
    backend_ = test_device::MakeBackend(GetParam(), spec_, capacity_, scratch).value();
    backend_spec_ = spec_;
    backend_capacity_ = capacity_;
  }
  return *backend_;
}

void BackendTest::UseThreads(int num_threads) {
  if (on_cpu()) capacity_.num_threads = num_threads;
}

void BackendTest::Run(StepViews step, Backend::Ops ops) {
  const size_t num_requests = step.score_requests.size() + step.sample_requests.size();
  const int num_rows =
      step.batch.empty() ? static_cast<int>(std::max({size_t{1}, step.tokens.size(), num_requests}))
                         : step.batch.back().first_row + step.batch.back().num_rows;
  const std::vector<BlockId> block_table(BlocksFor(num_rows));
  const BatchSequence sequence = {.num_rows = num_rows, .block_table = block_table.data()};
  std::vector<int> rows(num_rows);
  std::iota(rows.begin(), rows.end(), 0);
  const std::vector<TokenId> tokens(num_rows);

  if (step.batch.empty()) step.batch = {&sequence, 1};
  if (step.tokens.empty()) step.tokens = tokens;
  if (step.scored_rows.empty()) step.scored_rows = std::span(rows).first(step.scored.size());
  if (step.sampled_rows.empty()) step.sampled_rows = std::span(rows).last(step.sampled.size());
  ASSERT_EQ(backend().Run(step, ops), absl::OkStatus());
}

void BackendTest::Run(absl::FunctionRef<void()> ops) {
  Run({}, [&](const StepViews& /*step*/) { ops(); });
}

std::span<std::byte> BackendTest::Allocate(size_t num_bytes) {
  memory_.emplace_back(test_device::Allocate(num_bytes), test_device::Free);
  const std::span bytes(memory_.back().get(), num_bytes);
  test_device::Fill(bytes, kNanByte);
  return bytes;
}

Tensor BackendTest::NewTensor(int rows, int cols, DType dtype) {
  return {.data = Allocate(static_cast<size_t>(rows) * cols * BytesOf(dtype)).data(),
          .dtype = dtype,
          .rows = rows,
          .cols = cols};
}

KvLayer BackendTest::NewPool(int num_blocks, int num_kv_heads, int head_size, KvFormat format) {
  return {
      .data = Allocate(HeadBytes(format, head_size) * 2 * num_kv_heads * kBlockSize * num_blocks)
                  .data(),
      .format = format,
      .num_kv_heads = num_kv_heads,
      .head_size = head_size};
}

std::span<float> BackendTest::NewTile(int vocab_size) {
  const size_t count = LogitsTileFloats(vocab_size, test_device::LogitsTileRows(capacity_));
  memory_.emplace_back(test_device::Allocate(count * sizeof(float)), test_device::Free);
  const std::span tile(reinterpret_cast<float*>(memory_.back().get()), count);
  Spoil(std::as_writable_bytes(tile));
  return tile;
}

std::byte* BackendTest::UploadBytes(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  memory_.emplace_back(test_device::Allocate(bytes.size()), test_device::Free);
  test_device::Upload(bytes, memory_.back().get());
  return memory_.back().get();
}

Tensor BackendTest::Upload(const HostTensor& tensor) {
  return {.data = UploadBytes(Encode(tensor.values, tensor.dtype)),
          .dtype = tensor.dtype,
          .rows = tensor.rows,
          .cols = tensor.cols};
}

Matrix BackendTest::Pack(const HostTensor& weights) {
  return PackRows(
      Encode(weights.values, weights.dtype),
      {.format = StorageFormatOf(weights.dtype), .rows = weights.rows, .cols = weights.cols});
}

// As the loader does it: a few rows at a time, through the back end's own buffer. Some
// batches have both whole panels and parts of them.
Matrix BackendTest::PackRows(std::span<const std::byte> stored, Matrix matrix) {
  const std::span<std::byte> memory =
      Allocate(PackedMatrixBytes(matrix.rows, matrix.cols, matrix.format, matrix.quant));
  test_device::Fill(memory, std::byte{0});
  matrix.data = memory.data();
  const std::span<std::byte> buffer = backend().LoadBuffer();
  const size_t row_bytes = stored.size() / matrix.rows;
  const int rows_at_once = std::min(53, static_cast<int>(buffer.size() / row_bytes));
  for (int row = 0; row < matrix.rows; row += rows_at_once) {
    const std::span rows = buffer.first(std::min(rows_at_once, matrix.rows - row) * row_bytes);
    std::copy_n(&stored[row * row_bytes], rows.size(), rows.begin());
    EXPECT_EQ(backend().PackRows(rows, row, matrix), absl::OkStatus());
  }
  return matrix;
}

Matrix BackendTest::HeadFor(const std::vector<float>& logits) {
  std::vector<float> parts;
  for (float rest : logits) {
    for (int i = 0; i < Width(1); ++i) {
      parts.push_back(Round(rest, operand_dtype()));
      rest -= parts.back();
    }
  }
  return Pack(HostTensor::Of(static_cast<int>(logits.size()), parts, operand_dtype()));
}

Tensor BackendTest::Ones(int rows) {
  const std::vector<float> ones(static_cast<size_t>(rows) * Width(1), 1);
  return Upload(HostTensor::Of(rows, ones, operand_dtype()));
}

std::vector<float> BackendTest::RandomFloats(size_t count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random_);
  return values;
}

HostTensor BackendTest::RandomTensor(int rows, int cols, float deviation, DType dtype) {
  return HostTensor::Of(rows, RandomFloats(static_cast<size_t>(rows) * cols, deviation), dtype);
}

std::vector<TokenId> BackendTest::RandomTokens(int count, int vocab_size) {
  std::uniform_int_distribution<TokenId> uniform(0, vocab_size - 1);
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = uniform(random_);
  return tokens;
}

std::vector<std::vector<BlockId>> BackendTest::RandomBlockTables(const std::vector<int>& lengths) {
  std::vector<BlockId> blocks;
  for (const int length : lengths) {
    for (int i = 0; i < BlocksFor(length); ++i)
      blocks.emplace_back(static_cast<int>(blocks.size()));
  }
  std::ranges::shuffle(blocks, random_);
  std::vector<std::vector<BlockId>> tables;
  auto next = blocks.begin();
  for (const int length : lengths) {
    tables.emplace_back(next, next + BlocksFor(length));
    next += BlocksFor(length);
  }
  return tables;
}

HostTensor Download(Tensor tensor) {
  const std::span bytes(tensor.data, tensor.Rows(tensor.rows, 0).data);
  return {.dtype = tensor.dtype,
          .rows = tensor.rows,
          .cols = tensor.cols,
          .values = Decode(DownloadList(bytes), tensor.dtype)};
}

std::vector<TokenLogprob> Flatten(const RowLogprobs& row, int num_top) {
  std::vector<TokenLogprob> flat(row.top, row.top + num_top);
  flat.push_back(row.chosen);
  return flat;
}

testing::AssertionResult SameBits(const HostTensor& actual, const HostTensor& expected) {
  if (actual.rows != expected.rows || actual.cols != expected.cols) {
    return testing::AssertionFailure() << "the shapes differ";
  }
  for (size_t i = 0; i < actual.values.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual.values[i]) != std::bit_cast<uint32_t>(expected.values[i])) {
      return testing::AssertionFailure()
             << "row " << i / actual.cols << ", column " << i % actual.cols << " is "
             << actual.values[i] << ", not " << expected.values[i];
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Near(const HostTensor& actual, std::span<const Expected> expected,
                              double tolerance) {
  if (actual.values.size() != expected.size()) {
    return testing::AssertionFailure() << "the sizes differ";
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto [value, slack] = expected[i];
    const double margin = slack + (tolerance * (1 + std::abs(value)));
    const auto stored = [&](double number) -> double {
      return actual.dtype == DType::kF32 ? number : Round(number, actual.dtype);
    };
    const double low = stored(value - margin);
    const double high = stored(value + margin);
    if (low <= actual.values[i] && actual.values[i] <= high) continue;
    return testing::AssertionFailure()
           << "row " << i / actual.cols << ", column " << i % actual.cols << " is "
           << actual.values[i] << ", not from " << low << " to " << high;
  }
  return testing::AssertionSuccess();
}

}  // namespace cistern
