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
constexpr int64_t kMaxTokenIdBytes = 4;
// What a call takes beside its text, in a message or as an object that is kept kTextCopies times.
constexpr int64_t kCallBytes = 96;

// A choice's text is gathered in strings, which can be twice their size, and is then serialised.
constexpr int64_t kTextCopies = 3;
// What a whole reply is charged for before its text is known. Prose has under 5 bytes a token.
constexpr int64_t kExpectedTextBytesPerToken = 8;
constexpr int64_t kExpectedTextBytesPerChoice = 2 * kKiB;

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
      return v1::FINISH_REASON_STOP;
    case FinishReason::kToolCalls:
      return v1::FINISH_REASON_TOOL_CALLS;
    case FinishReason::kLength:
      return v1::FINISH_REASON_LENGTH;
    case FinishReason::kAbort:
      return v1::FINISH_REASON_ABORT;
  }
  return v1::FINISH_REASON_UNSPECIFIED;
}

template <typename Message>
void SetFinish(const FinishEvent& finish, Message& message) {
  message.set_finish_reason(ToProto(finish.reason));
  SetUsage(finish, *message.mutable_usage());
  message.mutable_usage()->set_reasoning_tokens(finish.num_reasoning_tokens);
  if (finish.stop_string) {
    message.set_stop_string(std::string(*finish.stop_string));
  } else if (finish.stop_token) {
    message.set_stop_token_id(*finish.stop_token);
  }
}

// The entry for call number `index`, which is the latest call or the next.
v1::ToolCallDelta& CallAt(int index, v1::GenerateResponse& message) {
  auto& calls = *message.mutable_tool_calls();
  if (calls.empty() || calls.rbegin()->index() != index) calls.Add()->set_index(index);
  return *calls.rbegin();
}

v1::ToolCall& CallAt(int index, v1::Choice& message) {
  if (index == message.tool_calls_size()) message.add_tool_calls();
  return *message.mutable_tool_calls(index);
}

// Sets all that `output` gives a GenerateResponse or a Choice, except the logprobs.
template <typename Message>
void SetOutput(ChoiceReader& reader, const ChoiceOutput& output, Message& message) {
  message.mutable_token_ids()->Add(output.tokens.begin(), output.tokens.end());
  const EventHandlers handlers{
      [&](const TextEvent& event) { message.mutable_text()->append(event.text); },
      [&](const ReasoningEvent& event) { message.mutable_reasoning()->append(event.text); },
      [&](const ToolCallEvent& event) {
        auto& call = CallAt(event.index, message);
        call.set_id(std::string(event.id));
        call.set_name(std::string(event.name));
      },
      [&](const ToolArgumentsEvent& event) {
        CallAt(event.index, message).mutable_arguments()->append(event.text);
      },
      [&](const FinishEvent& event) { SetFinish(event, message); }};
  OutputEvents events = reader.Read(output);
  while (const std::optional<OutputEvent> event = events.Next()) std::visit(handlers, *event);
}

// The bytes of all the strings that SetOutput would give a Choice.
int64_t MeasureText(const Generation& generation, int choice) {
  const EventHandlers handlers{
      [](const TextEvent& event) { return event.text.size(); },
      [](const ReasoningEvent& event) { return event.text.size(); },
      [](const ToolCallEvent& event) { return kCallBytes + event.id.size() + event.name.size(); },
      [](const ToolArgumentsEvent& event) { return event.text.size(); },
      [](const FinishEvent& event) { return event.stop_string.value_or("").size(); }};
  ChoiceReader reader(generation.request(), choice);
  OutputEvents events = reader.Read(generation.output(choice));
  size_t bytes = 0;
  while (const std::optional<OutputEvent> event = events.Next()) {
    bytes += std::visit(handlers, *event);
  }
  return static_cast<int64_t>(bytes);
}

// Appends messages that have only `logprobs`.
template <typename Message>
void AppendLogprobs(Positions positions, std::string& bytes) {
  Message piece;
  while (!positions.entries.empty()) {
    piece.clear_logprobs();
    AddLogprobs(positions.TakePiece(), *piece.mutable_logprobs());
    piece.AppendToString(&bytes);
  }
}

// Makes the message that begins at `start` the value of a field, by putting a tag and its length
// before it.
void MakeField(int number, size_t start, std::string& bytes) {
  using google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  uint8_t head[16];
  uint8_t* end = CodedOutputStream::WriteTagToArray((number * 8) + kLengthDelimited, head);
  end = CodedOutputStream::WriteVarint64ToArray(bytes.size() - start, end);
  bytes.insert(start, reinterpret_cast<const char*>(head), end - head);
}

// The most bytes of a CompleteResponse, without its choices' strings.
ReplySize CompleteListBytes(const ValidRequest& request) {
  const Task& task = request.tasks().front();
  return {.fixed_bytes = std::ssize(request.id()) + MaxPromptLogprobsBytes(task) +
                         (2 * request.num_choices() + 1) * kMaxScalarsBytes,
          .bytes_per_token = kMaxTokenIdBytes + request.logprobs_per_token() * kMaxEntryBytes};
}

int64_t BytesAtEnd(const ReplySize& size, const Generation& generation) {
  int64_t bytes = size.fixed_bytes;
  for (int choice = 0; choice < generation.request().num_choices(); ++choice) {
    bytes += size.bytes_per_token * std::ssize(generation.output(choice).tokens);
  }
  return bytes;
}

}  // namespace

Positions PromptPositions(const Generation& generation) {
  const Scoring& scoring = *generation.request().TaskOf(0).scoring;
  return {generation.prompt_logprobs(0), scoring.num_top, scoring.start};
}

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

int64_t MaxPromptLogprobsBytes(const Task& task) {
  if (!task.scoring) return 0;
  return MaxLogprobsBytes(std::ssize(task.prompt) - task.scoring->start, task.scoring->num_top);
}

int64_t MaxDeltaBytes(const ValidRequest& request) {
  const int64_t bytes = MaxLogprobsBytes(kMaxDeltaTokens, request.sampling().num_top_logprobs);
  if (request.reply_rules() == nullptr) return bytes;
  // The reader can let go of all that it has held back, and each token can begin a call.
  return bytes + ChoiceReader::MemoryBytes(request) + kMaxDeltaTokens * kCallBytes;
}

std::string EncodeDelta(Generation& generation, const Delta& delta, std::string_view request_id) {
  v1::GenerateResponse message;
  if (!request_id.empty()) message.set_request_id(std::string(request_id));
  message.set_index(delta.choice);
  const int num_top = generation.request().sampling().num_top_logprobs;
  AddLogprobs({.entries = delta.logprobs, .num_top = num_top}, *message.mutable_logprobs());
  SetOutput(generation.reader(delta.choice), delta, message);
  return message.SerializeAsString();
}

std::string EncodePromptLogprobs(const Positions& piece, std::string_view request_id) {
  v1::GenerateResponse message;
  message.set_request_id(std::string(request_id));
  message.mutable_prompt_logprobs()->set_start(piece.start);
  AddLogprobs(piece, *message.mutable_prompt_logprobs()->mutable_logprobs());
  return message.SerializeAsString();
}

ReplySize ExpectedCompleteSize(const ValidRequest& request) {
  ReplySize size = CompleteListBytes(request);
  size.fixed_bytes += ChoiceReader::MemoryBytes(request) +
                      request.num_choices() * kTextCopies * kExpectedTextBytesPerChoice;
  size.bytes_per_token += int64_t{sizeof(TokenId)} + kTextCopies * kExpectedTextBytesPerToken;
  return size;
}

int64_t ExpectedCompleteBytes(const Generation& generation) {
  return BytesAtEnd(ExpectedCompleteSize(generation.request()), generation);
}

CompleteText MeasureCompleteText(const Generation& generation) {
  const int num_choices = generation.request().num_choices();
  int64_t bytes = 0;
  for (int choice = 0; choice < num_choices; ++choice) bytes += MeasureText(generation, choice);
  const int64_t expected_bytes = BytesAtEnd(
      {num_choices * kExpectedTextBytesPerChoice, kExpectedTextBytesPerToken}, generation);
  return {bytes, kTextCopies * std::max<int64_t>(bytes - expected_bytes, 0)};
}

std::string EncodeCompleteResponse(Generation& generation, const CompleteText& text) {
  const ValidRequest& request = generation.request();
  std::string bytes;
  bytes.reserve(BytesAtEnd(CompleteListBytes(request), generation) + text.bytes);
  v1::CompleteResponse head;
  head.set_request_id(request.id());
  if (request.tasks().front().scoring) {
    const Positions positions = PromptPositions(generation);
    head.mutable_prompt_logprobs()->set_start(positions.start);
    AppendLogprobs<v1::PromptLogprobs>(positions, bytes);
    MakeField(v1::CompleteResponse::kPromptLogprobsFieldNumber, 0, bytes);
  }
  head.AppendToString(&bytes);

  for (int choice = 0; choice < request.num_choices(); ++choice) {
    const size_t start = bytes.size();
    const ChoiceOutput& output = generation.output(choice);
    v1::Choice message;
    SetOutput(generation.reader(choice), output, message);
    message.AppendToString(&bytes);
    AppendLogprobs<v1::Choice>({output.logprobs, request.sampling().num_top_logprobs}, bytes);
    MakeField(v1::CompleteResponse::kChoicesFieldNumber, start, bytes);
  }
  return bytes;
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
