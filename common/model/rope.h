// Rotary position embeddings.
#pragma once

#include <cstdint>
#include <vector>

namespace cistern {

class ConfigReader;

enum class RopeScaling : uint8_t { kNone, kLinear, kLlama3, kYarn, kLongRope };

struct RopeSpec {
  int size = 0;  // So many of a head's elements turn, in pairs.
  double theta = 10000;
  RopeScaling scaling = RopeScaling::kNone;
  double factor = 1;
  float magnitude = 1;       // Multiplies the elements that turn.
  int original_context = 0;  // What the model was trained on before it was scaled.

  // kLlama3 and kYarn slow the pairs that turn fewer than `few_turns` times in the original
  // context, keep those that turn more than `many_turns` times, and blend those in between.
  double few_turns = 0;
  double many_turns = 0;
  bool blend_whole_pairs = true;  // kYarn widens that range to whole numbers of pairs.

  // kLongRope slows each pair by its own factor: a long one if the context is past the original.
  std::vector<float> short_factors;
  std::vector<float> long_factors;

  friend bool operator==(const RopeSpec&, const RopeSpec&) = default;
};

// Reads any of the spellings that versions of transformers have written. `settings` is the object
// that holds the kind of scaling, and `theta` is what to use if that has none.
RopeSpec ReadRopeSpec(const ConfigReader& config, const ConfigReader& settings, int head_size,
                      int max_position_embeddings, double theta);

// Radians per position for each pair that turns. They hold for every sequence, however short, as
// changing them part of the way would invalidate its keys.
std::vector<float> RopeFrequencies(const RopeSpec& rope, int max_model_len);

}  // namespace cistern
