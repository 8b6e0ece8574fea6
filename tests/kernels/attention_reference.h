// Rotation and causal attention in float64.
#pragma once

#include <optional>
#include <vector>

#include "common/kv_format.h"
#include "common/model/layer_kinds.h"
#include "tests/kernels/host_tensor.h"

namespace cistern {

struct Heads {
  int num_query() const { return num_kv * group_size; }
  int qkv_cols() const { return (num_query() + (2 * num_kv)) * size; }
  float scale() const;
  std::vector<float> Frequencies() const;
  std::vector<float> Slopes() const;

  int num_kv = 0;
  int group_size = 0;
  int size = 0;
  DType dtype = DType::kF16;  // Of the pool, or that its codes are widened to.
  int num_still = 0;          // The last so many elements of a head do not turn.
  int window = kWholeContext;
  bool sloped = false;
  std::optional<KvFormat> codes;  // For an 8-bit pool.
};

// The output rows from position `first` on, for a sequence whose rows before rotation are `qkv`.
//
// Rotated queries are rounded to the type of `qkv`, and keys and values to the pool's. If `qkv` has
// 16 bits, the slack allows for rounding each probability likewise, and for each rotated number
// that is so near a tie that f32 may round it the other way. For an 8-bit pool, it allows
// likewise for each code, scale and offset that is near a tie.
std::vector<Expected> ReferenceAttention(const Heads& heads, const HostTensor& qkv, int first);

}  // namespace cistern
