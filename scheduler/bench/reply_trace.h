#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

// What a streamed reply held, and when its parts came. Times are seconds from the start of the run.
struct ReplyTrace {
  double began_seconds = 0;
  double ended_seconds = 0;
  std::vector<double> token_seconds;         // One for each event that brought output.
  std::optional<int64_t> num_prompt_tokens;  // These three are by the server's own count.
  std::optional<int64_t> num_output_tokens;
  int64_t num_cached_tokens = 0;
  absl::Status status;
};

// Builds a trace from the server-sent events of OpenAI's completions or chat, cut up in any way.
class TraceRecorder {
 public:
  explicit TraceRecorder(double began_seconds) : trace_{.began_seconds = began_seconds} {}

  void Add(std::string_view bytes, double now_seconds);

  // `transfer` is how the connection fared.
  ReplyTrace Finish(const absl::Status& transfer, int http_status, double now_seconds) &&;

 private:
  void AddLine(std::string_view line, double now_seconds);

  ReplyTrace trace_;
  std::string line_;
  std::string start_;  // The start of the body, for an error's message.
  bool finished_ = false;
};

// The message in an error body of OpenAI's, or else the start of the body.
absl::Status HttpFailure(int http_status, std::string_view body);

}  // namespace cistern
