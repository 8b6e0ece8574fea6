// What --quantization means for a checkpoint, and what a plan says about its weights' formats.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/status.h"
#include "scheduler/plan/planner.h"

namespace cistern {

// Refuses to quantise a checkpoint again.
absl::Status CheckQuantization(const ModelLayout& model, const SizingFlags& flags);

// For the weights' row of the printed plan.
std::string_view DescribeWeights(const ModelLayout& shard, const Capacity& capacity);

// About matrices that lose precision unasked, and those that cannot be quantised as was asked.
std::vector<std::string> NoticesOnWeights(std::span<const ModelLayout> shards,
                                          const Capacity& capacity);

}  // namespace cistern
