#include "scheduler/api/grpc/reply_codec.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <optional>
#include <variant>

#include "cistern/v1/inference.pb.h"

namespace cistern::grpc_api {
namespace {

// A token with its logprob: three tags, a length, an id and a float.
constexpr int64_t kMaxEntryBytes = 3 + 2 + 4 + 4;
// All of a reply's fields that are not lists or strings.
constexpr int64_t kMaxScalarsBytes = 64;
constexpr int64_t kTokensPerPiece = 4096;

void AddLogprobs(const Positions& positions,
                 google::protobuf::RepeatedPtrField<v1::TokenLogprob>& out) {
  const size_t stride = LogprobsPerPosition(positions.num_top);
  for (size_t at = 0; at < positions.entries.size(); at += stride) {
    v1::TokenLogprob& position = *out.Add();
    position.set_token_id(positions.entries[at].token);
    position.set_logprob(positions.entries[at].logprob);
    for (const TokenLogprob& entry : positions.entries.subspan(at + 1, positions.num_top)) {
      v1::Alternative& alternative = *position.add_top();
      alternative.set_token_id(entry.token);
      alternative.set_logprob(entry.logprob);
    }
  }
}

void SetUsage(const Finish& finish, v1::Usage& usage) {
  usage.set_prompt_tokens(finish.num_prompt_tokens);
  usage.set_completion_tokens(finish.num_generated_tokens);
  usage.set_cached_tokens(finish.num_cached_tokens);
}

v1::FinishReason ToProto(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
    case FinishReason::kToolCalls:
      return v1::FINISH_REASON_STOP;
    case FinishReason::kLength:
      return v1::FINISH_REASON_LENGTH;
    case FinishReason::kAbort:
      return v1::FINISH_REASON_ABORT;
  }
  return v1::FINISH_REASON_UNSPECIFIED;
}

void SetFinish(const FinishEvent& finish, v1::GenerateResponse& message) {
  message.set_finish_reason(ToProto(finish.reason));
  SetUsage(finish, *message.mutable_usage());
  if (finish.stop_string) {
    message.set_stop_string(std::string(*finish.stop_string));
  } else if (finish.stop_token) {
    message.set_stop_token_id(*finish.stop_token);
  }
}

}  // namespace

Positions Positions::TakePiece() {
  const size_t stride = LogprobsPerPosition(num_top);
  const size_t max_positions = (kMaxPieceBytes - kMaxScalarsBytes) / (kMaxEntryBytes * stride);
  const Positions piece{entries.first(std::min(entries.size(), max_positions * stride)), num_top,
                        start};
  entries = entries.subspan(piece.entries.size());
  start += piece.size();
  return piece;
}

int64_t MaxLogprobsBytes(int64_t num_positions, int num_top) {
  return num_positions * LogprobsPerPosition(num_top) * kMaxEntryBytes + kMaxScalarsBytes;
}

std::string EncodeDelta(Generation& generation, const Delta& delta, std::string_view request_id) {
  v1::GenerateResponse message;
  if (!request_id.empty()) message.set_request_id(std::string(request_id));
  message.set_index(delta.choice);
  message.mutable_token_ids()->Add(delta.tokens.begin(), delta.tokens.end());
  const int num_top = generation.request().sampling().num_top_logprobs;
  AddLogprobs({.entries = delta.logprobs, .num_top = num_top}, *message.mutable_logprobs());

  const EventHandlers handlers{
      [&](const TextEvent& event) { message.mutable_text()->append(event.text); },
      [&](const ReasoningEvent&) {}, [&](const ToolCallEvent&) {},
      [&](const ToolArgumentsEvent&) {},
      [&](const FinishEvent& event) { SetFinish(event, message); }};
  OutputEvents events = generation.reader(delta.choice).Read(delta);
  while (const std::optional<OutputEvent> event = events.Next()) std::visit(handlers, *event);
  return message.SerializeAsString();
}

std::string EncodePromptLogprobs(const Positions& piece, std::string_view request_id) {
  v1::GenerateResponse message;
  message.set_request_id(std::string(request_id));
  message.mutable_prompt_logprobs()->set_start(piece.start);
  AddLogprobs(piece, *message.mutable_prompt_logprobs()->mutable_logprobs());
  return message.SerializeAsString();
}

std::string EncodeScoreResponse(Positions positions, const Finish& finish) {
  std::string bytes;
  bytes.reserve(MaxLogprobsBytes(positions.size(), positions.num_top));
  v1::ScoreResponse totals;
  totals.set_start(positions.start);
  SetUsage(finish, *totals.mutable_usage());
  v1::ScoreResponse piece;
  while (!positions.entries.empty()) {
    piece.clear_logprobs();
    AddLogprobs(positions.TakePiece(), *piece.mutable_logprobs());
    for (const auto& position : piece.logprobs()) totals.set_sum(totals.sum() + position.logprob());
    piece.AppendToString(&bytes);
  }
  totals.AppendToString(&bytes);
  return bytes;
}

int64_t MaxTokenizeResponseBytes(int64_t num_tokens, int vocab_size) {
  const int64_t id_bytes = google::protobuf::io::CodedOutputStream::VarintSize32(vocab_size);
  return num_tokens * id_bytes + CeilDiv(num_tokens, kTokensPerPiece) * kMaxScalarsBytes;
}

std::string EncodeTokenizeResponse(std::span<const TokenId> tokens, int vocab_size) {
  std::string bytes;
  bytes.reserve(MaxTokenizeResponseBytes(std::ssize(tokens), vocab_size));
  v1::TokenizeResponse piece;
  while (!tokens.empty()) {
    const auto some = tokens.first(std::min<size_t>(tokens.size(), kTokensPerPiece));
    piece.mutable_token_ids()->Assign(some.begin(), some.end());
    piece.AppendToString(&bytes);
    tokens = tokens.subspan(some.size());
  }
  return bytes;
}

}  // namespace cistern::grpc_api
