// Rotary position embeddings.
#pragma once

#include <cstdint>
#include <vector>

namespace cistern {

class ConfigReader;

enum class RopeScaling : uint8_t { kNone, kLinear, kLlama3, kYarn, kLongRope };

struct RopeSpec {
  int size = 0;  // How many of a head's elements are rotated, in pairs.
  double theta = 10000;
  RopeScaling scaling = RopeScaling::kNone;
  double factor = 1;
  float magnitude = 1;       // Multiplies the rotated elements.
  int original_context = 0;  // The context that the model was trained on before scaling.

  // kLlama3 and kYarn slow the pairs that rotate fewer than `few_rotations` times in the original
  // context, keep those that rotate more than `many_rotations` times, and blend those in between.
  double few_rotations = 0;
  double many_rotations = 0;
  bool blend_whole_pairs = true;  // kYarn widens that range to whole numbers of pairs.

  // kLongRope slows each pair by its own factor. It uses `long_factors` if the server's context is
  // longer than the original, and otherwise `short_factors`.
  std::vector<float> short_factors;
  std::vector<float> long_factors;

  friend bool operator==(const RopeSpec&, const RopeSpec&) = default;
};

// Reads any of the spellings that versions of transformers have written. `settings` is the object
// that holds the kind of scaling, and `theta` is what to use if that has none.
RopeSpec ReadRopeSpec(const ConfigReader& config, const ConfigReader& settings, int head_size,
                      int max_position_embeddings, double theta);

// Radians per position for each rotated pair. Every sequence uses the same frequencies, however
// short it is, because changing them as it grew would invalidate its cached keys.
std::vector<float> RopeFrequencies(const RopeSpec& rope, int max_model_len);

}  // namespace cistern
