// What the op tests share. They know only Backend, so every back end passes the same suite.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "tests/kernels/host_tensor.h"
#include "tests/kernels/test_device.h"

namespace cistern {

// No test has a larger vocabulary.
inline constexpr int kMaxTestVocabSize = 151936;

void PrintTo(const BackendKind& kind, std::ostream* out);

// How many of something a test can afford. The simulator would take too long over `count`, and so
// would compute-sanitizer, for which CISTERN_SMALL_TESTS is set.
int Affordable(int count, int small_count);

// Tensors, matrices and spans that these functions return are on the device, and last for the test.
class BackendTest : public testing::TestWithParam<BackendKind> {
 protected:
  BackendTest();

  static bool on_cpu() { return GetParam().device == DeviceKind::kCpu; }
  static DType operand_dtype() { return GetParam().operand_dtype; }
  static int Width(int cols) { return RoundUp(cols, GetParam().width_multiple); }

  // What a product with a matrix of this type takes `x` for. A CPU's bf16 kernels round it.
  static HostTensor AsMultiplied(HostTensor x, DType weights);

  // Changing either of the first two replaces the back end. Matrices and pools stay valid.
  ModelSpec& spec() { return spec_; }
  Capacity& capacity() { return capacity_; }
  Backend& backend();
  void UseThreads(int num_threads);

  // Runs the ops in a step. What that needs and `step` lacks is made up: its batch, its tokens and
  // the rows that its requests are for.
  void Run(StepViews step, Backend::Ops ops);
  void Run(absl::FunctionRef<void()> ops);

  // Memory from these three starts full of NaN, in any floating-point type, and of -1 as tokens.
  std::span<std::byte> Allocate(size_t num_bytes);
  Tensor NewTensor(int rows, int cols, DType dtype = operand_dtype());
  KvLayer NewPool(int num_blocks, int num_kv_heads, int head_size, KvFormat format);

  std::span<float> NewTile(int vocab_size);

  template <typename T>
  std::span<T> UploadList(const std::vector<T>& list) {
    return {reinterpret_cast<T*>(UploadBytes(std::as_bytes(std::span(list)))), list.size()};
  }
  Tensor Upload(const HostTensor& tensor);
  Matrix Pack(const HostTensor& weights);
  Matrix PackRows(std::span<const std::byte> stored, Matrix matrix);  // Gives `matrix` its data.

  // A head whose logits for a row of ones are exactly these. Where weights have 16 bits, each must
  // be under 32 and a multiple of 2^-18, or fit the type.
  Matrix HeadFor(const std::vector<float>& logits);
  Tensor Ones(int rows);

  std::mt19937& random() { return random_; }
  std::vector<float> RandomFloats(size_t count, float deviation = 1);
  HostTensor RandomTensor(int rows, int cols, float deviation = 1, DType dtype = operand_dtype());
  std::vector<TokenId> RandomTokens(int count, int vocab_size);

  // For sequences of these lengths, from a shuffled pool that just holds them.
  std::vector<std::vector<BlockId>> RandomBlockTables(const std::vector<int>& lengths);

 private:
  using Memory = std::unique_ptr<std::byte, decltype(&test_device::Free)>;

  std::byte* UploadBytes(std::span<const std::byte> bytes);

  std::mt19937 random_;
  ModelSpec spec_;
  Capacity capacity_;
  std::vector<Memory> memory_;

  Memory scratch_{nullptr, test_device::Free};
  std::unique_ptr<Backend> backend_;
  ModelSpec backend_spec_;
  Capacity backend_capacity_;
};

HostTensor Download(Tensor tensor);

template <typename T>
std::vector<T> DownloadList(std::span<T> list) {
  std::vector<T> copy(list.size());
  test_device::Download(std::as_bytes(list), reinterpret_cast<std::byte*>(copy.data()));
  return copy;
}

// The first `num_top` likeliest tokens, and then the chosen one.
std::vector<TokenLogprob> Flatten(const RowLogprobs& row, int num_top);

testing::AssertionResult SameBits(const HostTensor& actual, const HostTensor& expected);

// Each is a number within slack + tolerance * (1 + |value|), rounded once if it has 16 bits. So the
// tolerance is for arithmetic in f32 alone.
testing::AssertionResult Near(const HostTensor& actual, std::span<const Expected> expected,
                              double tolerance);

}  // namespace cistern

#define CISTERN_TEST_EVERY_BACKEND(suite)                                            \
  INSTANTIATE_TEST_SUITE_P(Backends, suite, testing::ValuesIn(test_device::Kinds()), \
                           testing::PrintToStringParamName())
