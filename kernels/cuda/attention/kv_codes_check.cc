#include "kernels/cuda/attention/kv_codes_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

#include "common/model/region.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/calls.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/number_types.h"
#include "kernels/kv_codes.h"

namespace cistern::cuda {
namespace {

constexpr int kCodedTokens = kBlockSize + 2;
constexpr int kCodedKvHeads = 2;
constexpr int kCodedGroup = 2;
constexpr int kCodedQueries = kCodedKvHeads * kCodedGroup;
constexpr int kCodedRowHeads = kCodedQueries + (2 * kCodedKvHeads);
constexpr int kStillElements = 16;  // At the end of a head, where RoPE does not reach.

// Its elements span over 17 powers of two, and so reach below E4M3's smallest normal number.
constexpr int kFadingToken = 3;

// The first shows each value by itself, and the second shows the keys.
constexpr std::array kCodedWindows = {1, 3};

using HeadElements = std::vector<double>;

// The most that each element may move: by its code, and by two roundings to 16 bits.
HeadElements SlackOf(KvFormat format, const HeadElements& head) {
  const auto [least, most] = std::ranges::minmax(head);
  const double step =
      CodeScale::For(format, static_cast<float>(least), static_cast<float>(most)).scale();
  HeadElements slack;
  for (const double element : head) {
    const double size = std::abs(element);
    const double by_code = format == KvFormat::kFp8 ? std::max(size / 16, step / 64) : step / 2;
    // The margin covers products of two errors, and a scale that is rounded the other way.
    slack.push_back(1.05 * (by_code + (size * 0x1p-7) + 0x1p-24));
  }
  return slack;
}

// Random tokens, and attention over them in f64.
class CodedTokens {
 public:
  // The elements are integers up to 128 times a power of two, which both 16-bit types hold.
  CodedTokens(KvFormat format, int head_size) : format_(format), size_(head_size) {
    std::minstd_rand random(1);
    std::uniform_int_distribution level(-96, 128);  // Off centre, so that int8 has an offset.
    std::uniform_real_distribution<float> turn(0, 2 * std::numbers::pi_v<float>);
    for (int token = 0; token < kCodedTokens; ++token) {
      for (int head = kCodedQueries; head < kCodedRowHeads; ++head) {
        for (int i = 0; i < size_; ++i) {
          const int exponent = token == kFadingToken ? -7 - (i % 18) : -7;
          qkv_[Start(token, head) + i] = std::ldexp(static_cast<float>(level(random)), exponent);
        }
      }
      // A query is its own token's key, or the one before. That key's score is then far from the
      // others', or would be without RoPE, and the codes can move it only a little.
      for (int head = 0; head < kCodedQueries; ++head) {
        const int source = std::max(0, token - (head % kCodedGroup));
        std::copy_n(&qkv_[Start(source, kCodedQueries + (head / kCodedGroup))], size_,
                    &qkv_[Start(token, head)]);
      }
      for (int i = 0; i < half_; ++i) {
        const float angle = turn(random);
        angles_[(token * 2 * half_) + i] = std::cos(angle);
        angles_[(token * 2 * half_) + half_ + i] = std::sin(angle);
      }
    }
  }

  std::span<const float> qkv() const { return qkv_; }
  std::span<const float> angles() const { return angles_; }

  // It makes a key's score against itself about 2.
  float scale() const { return 8.0F / static_cast<float>(size_); }

  // The bound is for the worst rounding of every element, so right kernels cannot exceed it.
  bool Allows(std::span<const float> result, int token, int head, int window) const {
    const std::vector<Seen> context = ContextOf(token, head, window);
    double total = 0;
    double least_total = 0;
    for (const Seen& seen : context) {
      total += seen.weight;
      least_total += seen.weight / seen.growth;
    }
    for (int i = 0; i < size_; ++i) {
      double expected = 0;
      for (const Seen& seen : context) expected += seen.weight * seen.value[i] / total;
      double bound = 0;
      for (const Seen& seen : context) {
        bound += seen.weight * ((seen.growth * seen.slack[i]) +
                                ((seen.growth - 1) * std::abs(seen.value[i] - expected)));
      }
      const bool is_near = std::abs(result[i] - expected) <= bound / least_total;
      if (!is_near) return false;
    }
    return true;
  }

 private:
  // A token that a query attends to.
  struct Seen {
    double weight = 0;
    double growth = 0;  // The most that its key's codes may multiply or divide the weight by.
    HeadElements value;
    HeadElements slack;
  };

  int Start(int token, int head) const { return ((token * kCodedRowHeads) + head) * size_; }

  HeadElements Head(int token, int head) const {
    const auto elements = qkv().subspan(Start(token, head), size_);
    return {elements.begin(), elements.end()};
  }

  // After RoPE and the Hadamard matrix.
  HeadElements Rotated(int token, int head) const {
    HeadElements x = Head(token, head);
    for (int i = 0; i < half_; ++i) {
      const double cos = angles_[(token * 2 * half_) + i];
      const double sin = angles_[(token * 2 * half_) + half_ + i];
      const double low = x[i];
      x[i] = (low * cos) - (x[half_ + i] * sin);
      x[half_ + i] = (low * sin) + (x[half_ + i] * cos);
    }
    for (int distance = 1; distance < HadamardSize(size_); distance *= 2) {
      const HeadElements old = x;
      for (int i = 0; i < size_; ++i) {
        x[i] = (old[i ^ distance] + ((i & distance) == 0 ? old[i] : -old[i])) / std::numbers::sqrt2;
      }
    }
    return x;
  }

  std::vector<Seen> ContextOf(int token, int head, int window) const {
    const HeadElements query = Rotated(token, head);
    const int key_head = kCodedQueries + (head / kCodedGroup);
    std::vector<Seen> context;
    for (int other = std::max(0, token + 1 - window); other <= token; ++other) {
      const HeadElements key = Rotated(other, key_head);
      const HeadElements key_slack = SlackOf(format_, key);
      double dot = 0;
      double dot_slack = 0;
      for (int i = 0; i < size_; ++i) {
        dot += query[i] * key[i];
        dot_slack += std::abs(query[i]) * key_slack[i];
      }
      const HeadElements value = Head(other, key_head + kCodedKvHeads);
      context.push_back(
          {std::exp(dot * scale()), std::exp(dot_slack * scale()), value, SlackOf(format_, value)});
    }
    return context;
  }

  KvFormat format_;
  int size_;
  int half_ = (size_ - kStillElements) / 2;
  std::vector<float> qkv_ = std::vector<float>(Start(kCodedTokens, 0));
  std::vector<float> angles_ = std::vector<float>(kCodedTokens * 2 * half_);
};

template <typename T>
absl::StatusOr<bool> MatchesHost(cudaStream_t stream, DType dtype, KvFormat format, int head_size,
                                 const Mirror& scratch) {
  const CodedTokens tokens(format, head_size);
  const std::array blocks = {BlockId(1), BlockId(0)};
  const std::array<BatchSequence, 1> batch = {{{0, kCodedTokens, 0, blocks.data()}}};
  RegionCursor cursor;
  const Region step = cursor.Take(4 * kKiB);
  const Region qkv = cursor.Take(std::ssize(tokens.qkv()), sizeof(T));
  const Region angles = cursor.Take(std::ssize(tokens.angles()), sizeof(float));
  const Region pool = cursor.Take(std::ssize(blocks) * kCodedKvHeads * 2 * kBlockSize,
                                  HeadBytes(format, head_size));
  const Region out = cursor.Take(int64_t{kCodedTokens} * kCodedQueries * head_size, sizeof(T));

  const StagedStep staged = Stage({.batch = batch}, {.rows = kCodedTokens}, /*cut_rules=*/{},
                                  {step.In(scratch.host), scratch.device}, {});
  std::ranges::copy(tokens.qkv(), qkv.In<T>(scratch.host).begin());
  std::ranges::copy(tokens.angles(), angles.In<float>(scratch.host).begin());
  std::ranges::fill(pool.In(scratch.host), std::byte{0});
  RETURN_IF_ERROR(Upload(stream, scratch.host.data(), scratch.device, pool.end()));

  const auto rows_in = [&](Region region, DType type, int cols) {
    return Tensor{scratch.device + region.offset, type, kCodedTokens, cols};
  };
  AttentionArgs args = {.plan = staged.plan,
                        .qkv = rows_in(qkv, dtype, kCodedRowHeads * head_size),
                        .kv = {scratch.device + pool.offset, format, kCodedKvHeads, head_size},
                        .rules = {.scale = tokens.scale()},
                        .out = rows_in(out, dtype, kCodedQueries * head_size)};
  RopeAndWriteKv(stream, args.plan.places, rows_in(angles, DType::kF32, head_size - kStillElements),
                 args.qkv, args.kv);
  for (const int window : kCodedWindows) {
    args.rules.window = window;
    Attention(stream, AttentionKernels::kPlain, args);
    RETURN_IF_ERROR(Check(cudaGetLastError(), "checking the kernels for an 8-bit KV cache"));
    RETURN_IF_ERROR(Download(stream, args.out.data, &scratch.host[out.offset], out.bytes));
    RETURN_IF_ERROR(Wait(stream));
    for (int i = 0; i < kCodedTokens * kCodedQueries; ++i) {
      const std::span<T> head = out.In<T>(scratch.host).subspan(i * head_size, head_size);
      const std::vector<float> result(head.begin(), head.end());
      if (!tokens.Allows(result, i / kCodedQueries, i % kCodedQueries, window)) return false;
    }
  }
  return true;
}

}  // namespace

absl::Status CheckKvCodes(cudaStream_t stream, DType dtype, KvFormat format, int head_size,
                          const Mirror& scratch) {
  if (!HasCodes(format)) return absl::OkStatus();
  const auto matches = With16BitType(dtype, []<typename T>(T) { return &MatchesHost<T>; });
  ASSIGN_OR_RETURN(const bool is_right, matches(stream, dtype, format, head_size, scratch));
  if (is_right) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the 8-bit KV cache gave wrong results on this GPU; leave out --kv-cache-dtype");
}

}  // namespace cistern::cuda
