#include "scheduler/bench/report.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "scheduler/json/writer.h"

namespace cistern {
namespace {

struct Statistic {
  std::string_view name;
  double milliseconds = 0;
};

// Interpolates between neighbours, as NumPy does.
double Quantile(const std::vector<double>& sorted, double share) {
  const double place = share * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  const size_t above = std::min(below + 1, sorted.size() - 1);
  return sorted[below] + (sorted[above] - sorted[below]) * (place - static_cast<double>(below));
}

std::array<Statistic, 4> StatisticsOf(const std::vector<double>& sorted) {
  const double sum = std::accumulate(sorted.begin(), sorted.end(), 0.0);
  return {{{"mean", 1000 * sum / static_cast<double>(sorted.size())},
           {"p50", 1000 * Quantile(sorted, 0.5)},
           {"p99", 1000 * Quantile(sorted, 0.99)},
           {"max", 1000 * sorted.back()}}};
}

}  // namespace

BenchReport BenchReport::Of(std::span<const ReplyTrace> traces) {
  BenchReport report;
  Latency first{"ttft", "Time to first token"};
  Latency between{"itl", "Between tokens"};
  Latency per_token{"tpot", "Per later token"};
  Latency whole{"e2e", "Whole request"};
  for (const ReplyTrace& trace : traces) {
    report.seconds = std::max(report.seconds, trace.ended_seconds);
    if (!trace.status.ok()) {
      if (report.num_failed++ == 0) report.first_failure = MessageOf(trace.status);
      continue;
    }
    const std::vector<double>& times = trace.token_seconds;
    const int64_t num_tokens = trace.num_output_tokens.value_or(std::ssize(times));
    ++report.num_completed;
    report.num_output_tokens += num_tokens;
    report.num_cached_tokens += trace.num_cached_tokens;
    if (!trace.num_prompt_tokens) report.num_prompt_tokens.reset();
    if (report.num_prompt_tokens) *report.num_prompt_tokens += *trace.num_prompt_tokens;

    first.sorted_seconds.push_back(times.front() - trace.began_seconds);
    whole.sorted_seconds.push_back(trace.ended_seconds - trace.began_seconds);
    for (size_t i = 1; i < times.size(); ++i)
      between.sorted_seconds.push_back(times[i] - times[i - 1]);
    if (num_tokens > 1) {
      per_token.sorted_seconds.push_back((trace.ended_seconds - times.front()) /
                                         static_cast<double>(num_tokens - 1));
    }
  }
  report.latencies = {std::move(first), std::move(between), std::move(per_token), std::move(whole)};
  for (Latency& latency : report.latencies) std::ranges::sort(latency.sorted_seconds);
  return report;
}

std::string BenchReport::AsTable() const {
  std::string table = fmt::format("{:<26}{:>10}{:>12}\n", fmt::format("In {:.2f} s", seconds),
                                  "total", "per second");
  const auto add_count = [&](std::string_view label, int64_t count) {
    table +=
        fmt::format("{:<26}{:>10}{:>12.2f}\n", label, count, static_cast<double>(count) / seconds);
  };
  add_count("Requests completed", num_completed);
  if (num_failed > 0) add_count("Requests failed", num_failed);
  if (num_prompt_tokens) add_count("Prompt tokens", *num_prompt_tokens);
  if (num_cached_tokens > 0) add_count("  from the prefix cache", num_cached_tokens);
  add_count("Output tokens", num_output_tokens);

  table += fmt::format("\n{:<26}{:>10}{:>12}{:>12}{:>12}\n", "Milliseconds", "mean", "p50", "p99",
                       "max");
  for (const Latency& latency : latencies) {
    if (latency.sorted_seconds.empty()) continue;
    table += fmt::format("{:<24}", latency.label);
    for (const Statistic& each : StatisticsOf(latency.sorted_seconds)) {
      table += fmt::format("{:>12.2f}", each.milliseconds);
    }
    table += '\n';
  }
  return table;
}

std::string BenchReport::AsJson() const {
  JsonWriter json;
  json.BeginObject().Key("duration_s").Number(seconds);
  json.Key("completed").Int(num_completed).Key("failed").Int(num_failed).Key("input_tokens");
  num_prompt_tokens ? json.Int(*num_prompt_tokens) : json.Null();
  json.Key("cached_tokens").Int(num_cached_tokens).Key("output_tokens").Int(num_output_tokens);
  json.Key("request_throughput").Number(num_completed / seconds);
  json.Key("output_throughput").Number(static_cast<double>(num_output_tokens) / seconds);
  for (const Latency& latency : latencies) {
    json.Key(fmt::format("{}_ms", latency.key));
    if (latency.sorted_seconds.empty()) {
      json.Null();
      continue;
    }
    json.BeginObject();
    for (const Statistic& each : StatisticsOf(latency.sorted_seconds)) {
      json.Key(each.name).Number(each.milliseconds);
    }
    json.EndObject();
  }
  return json.EndObject().Raw("\n").Take();
}

}  // namespace cistern
