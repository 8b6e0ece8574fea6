#include "tests/kernels/attention_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace cistern {
namespace {

// One head of one token, as a back end stores it.
struct Head {
  std::vector<float> values;
  std::vector<float> doubts;  // How far off each may rightly be: zero, or one last place.
};

// A head in float64, and how far off each element may be in f32.
struct ExactHead {
  std::vector<double> values;
  std::vector<double> errors;
};

ExactHead Rotate(std::span<const float> head, int position, std::span<const float> frequencies,
                 double factor = 1) {
  const size_t half = frequencies.size();
  ExactHead result;
  for (size_t i = 0; i < head.size(); ++i) {
    if (i >= 2 * half) {
      result.values.push_back(static_cast<float>(head[i] * factor));
      result.errors.push_back(0);
      continue;
    }
    const double angle = static_cast<float>(position) * frequencies[i % half];
    const double partner = i < half ? -head[i + half] : head[i - half];
    result.values.push_back(factor * ((head[i] * std::cos(angle)) + (partner * std::sin(angle))));
    result.errors.push_back(0x1p-22 * factor * (std::abs(head[i]) + std::abs(partner)));
  }
  return result;
}

// The product with Sylvester's Hadamard matrix, by its definition, in the longest runs that it can.
ExactHead TimesHadamard(const ExactHead& head) {
  const size_t size = head.values.size();
  const size_t run = size_t{1} << std::countr_zero(size);
  const double norm = std::sqrt(
      std::inner_product(head.values.begin(), head.values.end(), head.values.begin(), 0.0));
  ExactHead result = {std::vector<double>(size), std::vector<double>(size, 0x1p-21 * norm)};
  for (size_t i = 0; i < size; ++i) {
    const double* terms = &head.values[i / run * run];
    double sum = 0;
    for (size_t j = 0; j < run; ++j) sum += terms[j] * (1 - (2 * __builtin_parityl(i & j)));
    result.values[i] = sum / std::sqrt(run);
  }
  return result;
}

Head Rounded(const ExactHead& head, DType dtype) {
  Head result;
  for (size_t i = 0; i < head.values.size(); ++i) {
    const double exact = head.values[i];
    result.values.push_back(Round(exact, dtype));
    result.doubts.push_back(Round(exact + head.errors[i], dtype) -
                            Round(exact - head.errors[i], dtype));
  }
  return result;
}

// The nearest number that a code stands for. E4M3 has four significant bits, and a pool holds none
// of its subnormal numbers.
double NearestCode(double number, KvFormat format) {
  if (format == KvFormat::kInt8) return std::nearbyint(number);
  int exponent = 0;
  const double fraction = std::frexp(number, &exponent);
  const double nearest = std::ldexp(std::nearbyint(fraction * 16), exponent - 4);
  return std::abs(nearest) < 0x1p-6 ? 0 : nearest;
}

// What a head stands for in an 8-bit pool. The doubts cover each way that f32 may move its range
// and its elements.
Head Coded(const ExactHead& head, KvFormat format, DType dtype) {
  const auto [least, most] = std::ranges::minmax(head.values);
  const double error = std::ranges::max(head.errors) + (0x1p-22 * std::max(most, -least));
  const bool fp8 = format == KvFormat::kFp8;
  Head result = {.doubts = std::vector<float>(head.values.size())};
  std::pair<double, double> exact;
  for (const auto& [shift, growth] : {std::pair(0, 0), {-1, -1}, {-1, 1}, {1, -1}, {1, 1}}) {
    const double offset = fp8 ? 0 : Round(((least + most) / 2) + (shift * error), DType::kBf16);
    const double reach = std::max(most - offset, offset - least) + (growth * error);
    const double scale = std::max(Round(reach / (fp8 ? 448 : 127), DType::kBf16), 0x1p-100F);
    if (shift != 0 && exact == std::pair(offset, scale)) continue;
    if (shift == 0) exact = {offset, scale};
    for (size_t i = 0; i < head.values.size(); ++i) {
      const auto stored = [&](int side) {
        const double code = NearestCode((head.values[i] + (side * error) - offset) / scale, format);
        return Round(((code * scale) + offset) * (1 + (side * 0x1p-23)), dtype);
      };
      if (shift == 0) result.values.push_back(stored(0));
      result.doubts[i] = std::max({result.doubts[i], std::abs(stored(-1) - result.values[i]),
                                   std::abs(stored(1) - result.values[i])});
    }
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
void Attend(const Head& query, std::span<const Head> keys, std::span<const Head> values,
            double scale, double slope, DType dtype, bool has_codes, std::span<Expected> out) {
  std::vector<double> weights;
  for (const Head& key : keys) {
    const auto distance = static_cast<double>(&keys.back() - &key);
    weights.push_back((Dot(query.values, key.values) * scale) - (slope * distance));
  }
  const double max = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - max);
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (int token = 0; token < std::ssize(keys); ++token) {
    const std::span<const float> value = values[token].values;
    const double probability = weights[token] / sum;
    for (size_t i = 0; i < out.size(); ++i) out[i].value += probability * value[i];
  }
  if (dtype == DType::kF32 && !has_codes) return;

  // An error in a weight may reach the weighted sum, the sum of the weights, or both.
  for (int token = 0; token < std::ssize(keys); ++token) {
    const double share =
        RoundingError(1, dtype) + std::expm1(DoubtOfProduct(query, keys[token]) * scale);
    const double error = ((weights[token] * share) + RoundingError(0, dtype)) / sum;
    const std::span<const float> value = values[token].values;
    for (size_t i = 0; i < out.size(); ++i) {
      out[i].slack += error * (std::abs(value[i]) + std::abs(out[i].value));
      out[i].slack += weights[token] / sum * values[token].doubts[i];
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
  const auto rotated = [&](int position, int head, double times) {
    const ExactHead exact = Rotate(head_at(position, head), position, frequencies, times);
    return heads.codes ? TimesHadamard(exact) : exact;
  };
  const auto stored = [&](const ExactHead& head) {
    return heads.codes ? Coded(head, *heads.codes, heads.dtype) : Rounded(head, heads.dtype);
  };
  std::vector<Expected> out(size * (qkv.rows - first) * heads.num_query());
  for (int kv_head = 0; kv_head < heads.num_kv; ++kv_head) {
    const int key_head = heads.num_query() + kv_head;
    std::vector<Head> keys;
    std::vector<Head> values;
    for (int position = 0; position < qkv.rows; ++position) {
      keys.push_back(stored(rotated(position, key_head, 1)));
      values.push_back(stored(Rotate(head_at(position, key_head + heads.num_kv), position, {})));
      if (position < first) continue;
      const int num_seen = std::min(position + 1, heads.window);
      for (int member = 0; member < heads.group_size; ++member) {
        const int head = (kv_head * heads.group_size) + member;
        const size_t offset = size * (((position - first) * heads.num_query()) + head);
        Attend(Rounded(rotated(position, head, factor), dtype), std::span(keys).last(num_seen),
               std::span(values).last(num_seen), heads.scale() / factor,
               heads.sloped ? slopes[head] : 0, dtype, heads.codes.has_value(),
               std::span(out).subspan(offset, size));
      }
    }
  }
  return out;
}

}  // namespace cistern
