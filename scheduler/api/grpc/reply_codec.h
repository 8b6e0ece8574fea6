// Serialises the engine's results. A message object is ten times the size of its bytes, so a long
// list is encoded in pieces: Protobuf reads messages that are put end to end as one.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "common/sampling_params.h"
#include "common/units.h"
#include "scheduler/engine/request/generation.h"
#include "scheduler/engine/request/reply_size.h"

namespace cistern::grpc_api {

// The logprobs of consecutive tokens. Each token has its own entry, and then `num_top`
// alternatives.
struct Positions {
  std::span<const TokenLogprob> entries;
  int num_top = 0;
  int start = 0;  // Where in the prompt the first one is.

  int size() const { return static_cast<int>(entries.size()) / LogprobsPerPosition(num_top); }

  // Removes and returns as many from the front as make a message of kMaxPieceBytes.
  Positions TakePiece();
};

// Those of the prompt, which the request must have asked for.
Positions PromptPositions(const Generation& generation);

inline constexpr int64_t kMaxPieceBytes = 16 * kKiB;

// The most bytes that this many positions take in a message.
int64_t MaxLogprobsBytes(int64_t num_positions, int num_top);
int64_t MaxPromptLogprobsBytes(const Task& task);

// The most that a delta's message takes, beyond the text of its tokens. A call's own memory covers
// that.
int64_t MaxDeltaBytes(const ValidRequest& request);

// Each is a GenerateResponse. `request_id` is empty in all but a stream's first.
std::string EncodeDelta(Generation& generation, const Delta& delta, std::string_view request_id);
std::string EncodePromptLogprobs(const Positions& piece, std::string_view request_id);

// What encoding a CompleteResponse holds, unless its text is unusually long. The longest token is
// some 30 times the average one, so a charge for the worst case would let few requests in at once.
ReplySize ExpectedCompleteSize(const ValidRequest& request);

struct CompleteText {
  int64_t bytes = 0;
  int64_t uncharged_bytes = 0;  // What encoding it holds beyond ExpectedCompleteBytes.
};

// These are for a whole reply that ended OK.
int64_t ExpectedCompleteBytes(const Generation& generation);
CompleteText MeasureCompleteText(const Generation& generation);
std::string EncodeCompleteResponse(Generation& generation, const CompleteText& text);

std::string EncodeScoreResponse(Positions positions, const Finish& finish);

int64_t MaxTokenizeResponseBytes(int64_t num_tokens, int vocab_size);
std::string EncodeTokenizeResponse(std::span<const TokenId> tokens, int vocab_size);

}  // namespace cistern::grpc_api
