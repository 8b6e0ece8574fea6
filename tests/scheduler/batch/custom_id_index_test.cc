#include "scheduler/batch/input/custom_id_index.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <string>

namespace cistern {
namespace {

TEST(CustomIdIndex, AgreesWithAMapAsItGrows) {
  std::mt19937 random(1);
  std::map<std::string, int64_t> first_lines;
  CustomIdIndex index;
  for (int64_t line = 1; line <= 5000; ++line) {
    const std::string id = std::to_string(random() % 4000);
    const auto [first, is_new] = first_lines.try_emplace(id, line);
    ASSERT_EQ(index.Insert(id, line).value(), is_new ? std::nullopt : std::optional(first->second));
  }
}

}  // namespace
}  // namespace cistern
