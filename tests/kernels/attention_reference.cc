#include "tests/kernels/attention_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace cistern {
namespace {

// One head of one token, as a back end stores it.
struct Head {
  std::vector<float> values;
  std::vector<float> doubts;  // How far off each may rightly be: zero, or one last place.
};

Head Rotate(std::span<const float> head, int position, std::span<const float> frequencies,
            DType dtype, double factor = 1) {
  const size_t half = frequencies.size();
  Head result;
  for (size_t i = 0; i < head.size(); ++i) {
    if (i >= 2 * half) {
      result.values.push_back(Round(static_cast<float>(head[i] * factor), dtype));
      result.doubts.push_back(0);
      continue;
    }
    const double angle = static_cast<float>(position) * frequencies[i % half];
    const double partner = i < half ? -head[i + half] : head[i - half];
    const double exact = factor * ((head[i] * std::cos(angle)) + (partner * std::sin(angle)));
    const double f32_error = 0x1p-22 * factor * (std::abs(head[i]) + std::abs(partner));
    result.values.push_back(Round(exact, dtype));
    result.doubts.push_back(Round(exact + f32_error, dtype) - Round(exact - f32_error, dtype));
  }
  return result;
}

double DoubtOfProduct(const Head& a, const Head& b) {
  double doubt = 0;
  for (size_t i = 0; i < a.values.size(); ++i) {
    doubt += (a.doubts[i] * std::abs(b.values[i])) + (b.doubts[i] * std::abs(a.values[i]));
  }
  return doubt;
}

// Attention of one query over all of `keys`.
void Attend(const Head& query, std::span<const Head> keys, const HostTensor& values, double scale,
            double slope, DType dtype, std::span<Expected> out) {
  std::vector<double> weights;
  for (const Head& key : keys) {
    const auto distance = static_cast<double>(&keys.back() - &key);
    weights.push_back((Dot(query.values, key.values) * scale) - (slope * distance));
  }
  const double max = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - max);
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (int token = 0; token < std::ssize(keys); ++token) {
    const std::span<const float> value = values.Row(token);
    const double probability = weights[token] / sum;
    for (size_t i = 0; i < out.size(); ++i) out[i].value += probability * value[i];
  }
  if (dtype == DType::kF32) return;

  // An error in a weight may reach the weighted sum, the sum of the weights, or both.
  for (int token = 0; token < std::ssize(keys); ++token) {
    const double share =
        RoundingError(1, dtype) + std::expm1(DoubtOfProduct(query, keys[token]) * scale);
    const double error = ((weights[token] * share) + RoundingError(0, dtype)) / sum;
    const std::span<const float> value = values.Row(token);
    for (size_t i = 0; i < out.size(); ++i) {
      out[i].slack += error * (std::abs(value[i]) + std::abs(out[i].value));
    }
  }
}

}  // namespace

float Heads::scale() const { return 1 / std::sqrt(static_cast<float>(size)); }

std::vector<float> Heads::Frequencies() const {
  std::vector<float> frequencies((size - num_still) / 2);
  for (int i = 0; i < std::ssize(frequencies); ++i) {
    frequencies[i] = static_cast<float>(std::pow(10000.0, -2.0 * i / size));
  }
  return frequencies;
}

std::vector<float> Heads::Slopes() const {
  std::vector<float> slopes(sloped ? num_query() : 0);
  for (int head = 0; head < std::ssize(slopes); ++head) {
    slopes[head] = std::pow(0.3F, static_cast<float>((head % 7) + 1));
  }
  return slopes;
}

std::vector<Expected> ReferenceAttention(const Heads& heads, const HostTensor& qkv, int first) {
  const std::vector<float> frequencies = heads.Frequencies();
  const std::vector<float> slopes = heads.Slopes();
  const size_t size = heads.size;
  // With a bf16 pool, the CPU scales a query and then rounds it.
  const bool rounds_scaled = qkv.dtype == DType::kF32 && heads.dtype == DType::kBf16;
  const DType dtype = rounds_scaled ? DType::kBf16 : qkv.dtype;
  const double factor = rounds_scaled ? heads.scale() : 1;
  const auto head_at = [&](int position, int head) {
    return qkv.Row(position).subspan(head * size, size);
  };
  std::vector<Expected> out(size * (qkv.rows - first) * heads.num_query());
  for (int kv_head = 0; kv_head < heads.num_kv; ++kv_head) {
    const int key_head = heads.num_query() + kv_head;
    std::vector<Head> keys;
    HostTensor values;
    for (int position = 0; position < qkv.rows; ++position) {
      keys.push_back(Rotate(head_at(position, key_head), position, frequencies, heads.dtype));
      const std::span<const float> value = head_at(position, key_head + heads.num_kv);
      values.Append(HostTensor::Of(1, {value.begin(), value.end()}, heads.dtype));
      if (position < first) continue;
      const int num_seen = std::min(position + 1, heads.window);
      const HostTensor seen_values = values.Rows(values.rows - num_seen, num_seen);
      for (int member = 0; member < heads.group_size; ++member) {
        const int head = (kv_head * heads.group_size) + member;
        const size_t offset = size * (((position - first) * heads.num_query()) + head);
        Attend(Rotate(head_at(position, head), position, frequencies, dtype, factor),
               std::span(keys).last(num_seen), seen_values, heads.scale() / factor,
               heads.sloped ? slopes[head] : 0, dtype, std::span(out).subspan(offset, size));
      }
    }
  }
  return out;
}

}  // namespace cistern
