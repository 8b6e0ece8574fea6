#include "common/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "common/model/config_reader.h"

namespace cistern {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

void ReadLlama3(const ConfigReader& settings, RopeSpec& rope) {
  rope.scaling = RopeScaling::kLlama3;
  rope.factor = settings.PositiveNumber("factor");
  rope.few_rotations = settings.PositiveNumber("low_freq_factor");
  rope.many_rotations = settings.PositiveNumber("high_freq_factor");
  if (rope.many_rotations <= rope.few_rotations) {
    settings.Refuse("high_freq_factor", "must be greater than low_freq_factor");
  }
}

void ReadYarn(const ConfigReader& settings, RopeSpec& rope) {
  rope.scaling = RopeScaling::kYarn;
  rope.few_rotations = settings.PositiveNumber("beta_slow", 1);
  rope.many_rotations = settings.PositiveNumber("beta_fast", 32);
  rope.blend_whole_pairs = settings.Flag("truncate", true);
  if (rope.many_rotations < rope.few_rotations)
    settings.Refuse("beta_fast", "must be at least beta_slow");
  if (rope.theta <= 1) settings.Refuse("rope_theta", "must be greater than 1");

  const auto growth = [&](double rate) {
    return 1 + (0.1 * rate * std::log(std::max(rope.factor, 1.0)));
  };
  const double magnitude = settings.Has("mscale") && settings.Has("mscale_all_dim")
                               ? growth(settings.PositiveNumber("mscale")) /
                                     growth(settings.PositiveNumber("mscale_all_dim"))
                               : growth(1);
  rope.magnitude = static_cast<float>(settings.PositiveNumber("attention_factor", magnitude));
}

void ReadLongRope(const ConfigReader& settings, RopeSpec& rope) {
  rope.scaling = RopeScaling::kLongRope;
  rope.short_factors = settings.PositiveNumbers("short_factor", rope.size / 2);
  rope.long_factors = settings.PositiveNumbers("long_factor", rope.size / 2);
  for (const char* field : {"short_mscale", "long_mscale"}) {
    if (settings.Has(field)) settings.Refuse(field, "is not supported; attention_factor is");
  }
  const double stretch =
      std::log(std::max(rope.factor, 1.0)) / std::log(std::max(rope.original_context, 2));
  rope.magnitude =
      static_cast<float>(settings.PositiveNumber("attention_factor", std::sqrt(1 + stretch)));
}

int ReadRotatedSize(const ConfigReader& config, const ConfigReader& settings, int head_size) {
  constexpr const char* kField = "partial_rotary_factor";
  const ConfigReader& holder = settings.Has(kField) ? settings : config;
  const double share = holder.PositiveNumber(kField, 1);
  const int size = static_cast<int>(head_size * std::min(share, 1.0));
  if (share > 1 || size == 0 || size % 2 != 0) {
    holder.Refuse(kField,
                  fmt::format("must leave an even number of a head's {} elements", head_size));
  }
  return size;
}

float ScaleAsLlama3(const RopeSpec& rope, float frequency) {
  const auto factor = static_cast<float>(rope.factor);
  const float wavelength = (1 / frequency) * static_cast<float>(2 * std::numbers::pi);
  if (wavelength < static_cast<float>(rope.original_context / rope.many_rotations))
    return frequency;
  if (wavelength > static_cast<float>(rope.original_context / rope.few_rotations)) {
    return frequency / factor;
  }
  const float rotations = (1 / wavelength) * static_cast<float>(rope.original_context);
  const float kept = (rotations - static_cast<float>(rope.few_rotations)) /
                     static_cast<float>(rope.many_rotations - rope.few_rotations);
  return ((1 - kept) * frequency / factor) + (kept * frequency);
}

// How much of its own frequency a pair keeps, from 0 to 1.
float ShareKeptByYarn(const RopeSpec& rope, int pair) {
  const auto pair_that_makes = [&](double rotations) {
    return rope.size * std::log(rope.original_context / (rotations * 2 * std::numbers::pi)) /
           (2 * std::log(rope.theta));
  };
  double first = pair_that_makes(rope.many_rotations);
  double last = pair_that_makes(rope.few_rotations);
  first = std::max(rope.blend_whole_pairs ? std::floor(first) : first, 0.0);
  last = std::min(rope.blend_whole_pairs ? std::ceil(last) : last, rope.size - 1.0);
  const auto width = static_cast<float>(first == last ? 0.001 : last - first);
  return 1 - std::clamp((static_cast<float>(pair) - static_cast<float>(first)) / width, 0.0F, 1.0F);
}

// Each operation rounds to 32 bits where transformers' does: a position in the thousands multiplies
// any difference in a frequency, so more precision here would be further from the reference.
float FrequencyOf(const RopeSpec& rope, int pair, int max_model_len) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rope.size);
  const float slowness = std::pow(static_cast<float>(rope.theta), exponent);
  const auto factor = static_cast<float>(rope.factor);
  switch (rope.scaling) {
    case RopeScaling::kNone:
    case RopeScaling::kLinear:
      break;
    case RopeScaling::kLlama3:
      return ScaleAsLlama3(rope, 1 / slowness);
    case RopeScaling::kYarn: {
      const float kept = ShareKeptByYarn(rope, pair);
      return (1 / (factor * slowness) * (1 - kept)) + (1 / slowness * kept);
    }
    case RopeScaling::kLongRope: {
      const bool is_long = max_model_len > rope.original_context;
      return 1 / ((is_long ? rope.long_factors : rope.short_factors)[pair] * slowness);
    }
  }
  return 1 / slowness / factor;
}

}  // namespace

RopeSpec ReadRopeSpec(const ConfigReader& config, const ConfigReader& settings, int head_size,
                      int max_position_embeddings, double theta) {
  RopeSpec rope{.size = ReadRotatedSize(config, settings, head_size),
                .theta = settings.PositiveNumber("rope_theta", theta)};
  const std::string type =
      settings.OneOf(settings.Has("rope_type") ? "rope_type" : "type",
                     {"default", "linear", "dynamic", "llama3", "yarn", "longrope", "su"});
  // Dynamic scaling changes nothing until a sequence is past the trained length, and none may be.
  if (type == "default" || type == "dynamic") return rope;
  if (type == "linear") {
    rope.scaling = RopeScaling::kLinear;
    rope.factor = settings.PositiveNumber("factor");
    return rope;
  }

  rope.original_context = (config.Has(kOriginalContext) ? config : settings)
                              .Size(kOriginalContext, kMaxPositions, max_position_embeddings);
  rope.factor = settings.PositiveNumber(
      "factor", static_cast<double>(max_position_embeddings) / rope.original_context);
  if (type == "llama3") {
    ReadLlama3(settings, rope);
  } else if (type == "yarn" && !settings.Has("long_factor")) {
    ReadYarn(settings, rope);
  } else {  // Phi-3 called it "su", and then "yarn", before it had its own name.
    ReadLongRope(settings, rope);
  }
  return rope;
}

std::vector<float> RopeFrequencies(const RopeSpec& rope, int max_model_len) {
  std::vector<float> frequencies(rope.size / 2);
  for (int pair = 0; pair < rope.size / 2; ++pair) {
    frequencies[pair] = FrequencyOf(rope, pair, max_model_len);
  }
  return frequencies;
}

}  // namespace cistern
