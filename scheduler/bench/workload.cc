#include "scheduler/bench/workload.h"

#include <array>
#include <utility>

#include "scheduler/json/writer.h"

namespace cistern {
namespace {

constexpr auto kWords = std::to_array<const char*>(
    {"the",   "of",    "and",  "to",    "in",    "is",   "for",   "that", "with", "on",   "as",
     "was",   "by",    "are",  "from",  "at",    "this", "have",  "not",  "but",  "they", "one",
     "all",   "time",  "new",  "more",  "other", "year", "first", "two",  "work", "day",  "way",
     "water", "house", "long", "small", "part",  "life", "world", "good", "high", "old",  "great",
     "place", "name",  "line", "light", "point", "end",  "home",  "hand", "land", "city", "river",
     "book",  "open",  "run",  "read",  "keep",  "turn", "help",  "show", "play"});

}  // namespace

Workload::Workload(WorkloadOptions options)
    : options_(std::move(options)), random_(options_.seed), arrivals_(~options_.seed) {}

int Workload::Draw(LengthRange range) {
  return range.least + static_cast<int>(random_() % (range.most - range.least + 1));
}

Workload::Request Workload::Next() {
  std::string prompt;
  for (int left = Draw(options_.input_tokens); left > 0; --left) {
    if (!prompt.empty()) prompt += ' ';
    prompt += kWords[random_() % kWords.size()];
  }
  JsonWriter json;
  json.BeginObject().Key("model").String(options_.model);
  if (options_.chat) {
    json.Key("messages").BeginArray().BeginObject().Key("role").String("user");
    json.Key("content").String(prompt).EndObject().EndArray();
  } else {
    json.Key("prompt").String(prompt);
  }
  json.Key("max_tokens").Int(Draw(options_.output_tokens)).Key("temperature").Int(0);
  if (options_.ignore_eos) json.Key("ignore_eos").Bool(true);
  json.Key("stream").Bool(true).Key("stream_options").BeginObject();
  json.Key("include_usage").Bool(true).EndObject().EndObject();

  Request request{.body = json.Take()};
  if (options_.requests_per_second) {
    request.due_seconds = due_seconds_;
    due_seconds_ += std::exponential_distribution(*options_.requests_per_second)(arrivals_);
  }
  return request;
}

}  // namespace cistern
