// The request in a row of a batch file: the body of one of OpenAI's routes, answered whole.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "scheduler/dialects/accept_request.h"
#include "scheduler/dialects/usage.h"

namespace cistern {

inline constexpr std::string_view kCompletionsUrl = "/v1/completions";
inline constexpr std::string_view kChatCompletionsUrl = "/v1/chat/completions";
inline constexpr std::string_view kResponsesUrl = "/v1/responses";

absl::Status UnknownBatchUrl();

// As ParseBody, but `stream` has no effect.
absl::StatusOr<ParsedRequest> ParseBatchRequest(const Services& services, std::string_view url,
                                                std::string_view body);

// Whether the server was only busy or unavailable, so that the same request may yet succeed.
inline bool IsRetryable(const absl::Status& failure) {
  return absl::IsResourceExhausted(failure) || absl::IsUnavailable(failure);
}

// The reply to such a request, which is kept as tokens until it is read.
class BatchReply {
 public:
  BatchReply(const ServedModel& model, Accepted accepted)
      : accepted_(std::move(accepted)), context_{model, accepted_.generation, json_} {}
  BatchReply(const BatchReply&) = delete;
  BatchReply& operator=(const BatchReply&) = delete;

  // Unset while the request runs.
  std::optional<absl::Status> ending() const { return accepted_.generation.ending(); }

  // After an OK ending: the next few KiB of JSON, or an empty string at the end.
  std::string NextPiece();
  Usage usage() const { return UsageOf(accepted_.generation); }

  // After the last piece.
  int64_t num_reasoning_tokens() const { return accepted_.writer->num_reasoning_tokens(); }

 private:
  Accepted accepted_;
  JsonWriter json_;
  const ReplyContext context_;
  std::optional<ReplyCoroutine> writing_;
};

}  // namespace cistern
