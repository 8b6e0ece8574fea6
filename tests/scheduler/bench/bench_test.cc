#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "scheduler/bench/report.h"
#include "scheduler/bench/workload.h"

namespace cistern {
namespace {

TEST(BenchReport, HasTheFiguresOfItsTraces) {
  const std::vector<ReplyTrace> traces = {
      {.began_seconds = 0, .ended_seconds = 4, .token_seconds = {1, 2, 4}, .num_output_tokens = 7},
      {.began_seconds = 1, .ended_seconds = 8, .token_seconds = {4, 8}},
      {.ended_seconds = 10, .token_seconds = {9}, .status = absl::UnknownError("lost")}};
  const auto report = nlohmann::json::parse(BenchReport::Of(traces).AsJson());
  EXPECT_EQ(report["output_throughput"], 0.9);
  EXPECT_EQ(report["request_throughput"], 0.2);
  EXPECT_EQ(report["ttft_ms"]["p50"], 2000);
  EXPECT_DOUBLE_EQ(report["itl_ms"]["p99"], 3960);  // numpy.percentile([1, 2, 4], 99) is 3.96.
  EXPECT_EQ(report["tpot_ms"]["mean"], (500 + 4000) / 2);
  EXPECT_EQ(report["e2e_ms"]["max"], 7000);
}

TEST(Workload, GapsBetweenArrivalsAreExponential) {
  constexpr int kCount = 20'000;
  Workload workload({.input_tokens = {1, 1}, .requests_per_second = 50, .seed = 1});
  double last_seconds = workload.Next().due_seconds.value();
  int num_over_mean = 0;
  for (int i = 0; i < kCount; ++i) {
    const double seconds = workload.Next().due_seconds.value();
    if (seconds - std::exchange(last_seconds, seconds) > 1.0 / 50) ++num_over_mean;
  }
  EXPECT_NEAR(kCount / last_seconds, 50, 1.5);
  EXPECT_NEAR(static_cast<double>(num_over_mean) / kCount, std::exp(-1), 0.015);
}

}  // namespace
}  // namespace cistern
