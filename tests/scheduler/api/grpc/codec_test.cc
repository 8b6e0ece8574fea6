#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "common/os/allocator.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/grpc/reply_codec.h"
#include "scheduler/api/grpc/request_codec.h"

namespace cistern::grpc_api {
namespace {

using testing::ElementsAre;
using testing::Pair;

// A length-delimited field, whatever its bytes.
std::string Field(int number, std::string_view payload) {
  std::string bytes(1, static_cast<char>(number << 3 | 2));
  size_t size = payload.size();
  for (; size >= 0x80; size >>= 7) bytes += static_cast<char>(size | 0x80);
  return (bytes += static_cast<char>(size)) += payload;
}

std::string Repeated(std::string_view bytes, int64_t count) {
  std::string all;
  for (int64_t i = 0; i < count; ++i) all += bytes;
  return all;
}

absl::Status RefusalOf(std::string_view bytes) { return DecodeGenerateRequest(bytes).status(); }

TEST(RequestCodecTest, UnsetDiffersFromZero) {
  v1::GenerateRequest request;
  request.set_text("a");
  request.mutable_sampling()->set_temperature(0);
  request.mutable_sampling()->set_logprobs(0);
  (*request.mutable_sampling()->mutable_logit_bias())[7] = -1.5;
  const RequestDraft draft = DecodeGenerateRequest(request.SerializeAsString()).value();
  EXPECT_EQ(draft.sampling.temperature, 0);
  EXPECT_EQ(draft.sampling.logprobs, 0);
  EXPECT_THAT(draft.sampling.logit_bias, ElementsAre(Pair(7, -1.5)));
  EXPECT_FALSE(draft.sampling.seed || draft.sampling.max_tokens || draft.prompt_logprobs);
  EXPECT_TRUE(draft.sampling.skip_special_tokens);
}

TEST(RequestCodecTest, NamesTheFieldWithInvalidUtf8) {
  EXPECT_EQ(FieldOf(RefusalOf(Field(1, "\xff"))), "text");
  EXPECT_EQ(FieldOf(RefusalOf(Field(3, Field(1, Field(2, "\xc3"))))), "chat.messages.content");
  EXPECT_EQ(FieldOf(RefusalOf(Field(1, "a") + Field(4, Field(8, "\xed\xa0\x80")))),
            "sampling.stop");
}

TEST(RequestCodecTest, IgnoresAFieldFromALaterVersion) {
  EXPECT_TRUE(RefusalOf(Field(1, "a") + Field(15, "\xff")).ok());
}

// Field 15 as a varint, as 8 bytes and as 4 bytes. The text after it shows that it was skipped.
TEST(RequestCodecTest, SkipsAnUnknownNumberOfEachWireType) {
  for (const std::string number : {"\x78\x80\x01", "\x79ghijklmn", "\x7Dghij"}) {
    EXPECT_EQ(FieldOf(RefusalOf(number + Field(1, "\xff"))), "text");
  }
}

TEST(RequestCodecTest, RefusesAGroup) {
  EXPECT_TRUE(absl::IsInvalidArgument(RefusalOf(Field(1, "a") + "\x7B\x7C")));
}

TEST(RequestCodecTest, RefusesAMessageThatIsCutShort) {
  const std::string whole = Field(3, Field(1, Field(1, "user") + Field(2, std::string(200, 'a'))));
  ASSERT_TRUE(RefusalOf(whole).ok());
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(absl::IsInvalidArgument(RefusalOf(whole.substr(0, size)))) << size;
  }
}

TEST(RequestCodecTest, TokenIdsThatAreNotPackedDoNotCountAsListEntries) {
  EXPECT_TRUE(RefusalOf(Repeated("\x10\x01", kMaxListedObjects + 1)).ok());
}

TEST(RequestCodecTest, RefusesListsThatWouldInflate) {
  const std::string lists[] = {
      Field(3, Repeated(Field(1, ""), kMaxListedObjects + 1)),   // chat.messages
      Field(4, Repeated(Field(8, ""), kMaxListedObjects + 1)),   // sampling.stop
      Field(4, Repeated(Field(15, ""), kMaxListedObjects + 1)),  // sampling.logit_bias
      Repeated("\x78\x01", kMaxListedObjects + 1),               // An unknown field.
      Repeated("\x08\x01", kMaxListedObjects + 1),               // A known one, of the wrong type.
      Field(2, Field(1, std::string(kMaxListedNumbers + 1, 1))),
      Repeated("\x10\x01", kMaxListedNumbers + 1),  // Token ids that are not packed.
  };
  for (const std::string& list : lists) EXPECT_TRUE(absl::IsOutOfRange(RefusalOf(list)));
}

TEST(RequestCodecTest, TemplateKwargsMustBeASmallShallowObject) {
  const auto with_kwargs = [](const std::string& json) { return Field(3, Field(3, json)); };
  const RequestDraft draft = DecodeGenerateRequest(with_kwargs(R"({"think": false})")).value();
  EXPECT_FALSE(jinja::Find(std::get<Chat>(draft.prompts[0]).template_kwargs, "think")->as_bool());
  const std::string deep = R"({"a":)" + Repeated("[", 9000) + Repeated("]", 9000) + R"(,"b":1})";
  const std::string large = R"({"a":")" + std::string(kMaxTemplateKwargsBytes, 'a') + R"("})";
  for (const std::string& json : {std::string("[]"), std::string("{"), deep, large}) {
    EXPECT_EQ(FieldOf(RefusalOf(with_kwargs(json))), "chat.chat_template_kwargs");
  }
}

TEST(RequestCodecTest, ATemplateValueMayNest64Deep) {
  const auto nested = [](int depth) {
    return Field(3, Field(3, R"({"a":)" + Repeated("[", depth) + Repeated("]", depth) + "}"));
  };
  EXPECT_TRUE(RefusalOf(nested(64)).ok());
  EXPECT_EQ(MessageOf(RefusalOf(nested(65))),
            "chat.chat_template_kwargs: is nested more than 64 deep");
}

TEST(RequestCodecTest, ATemplateVariablesNameDoesNotChangeWhichErrorItGets) {
  EXPECT_EQ(MessageOf(RefusalOf(Field(3, Field(3, R"({"nested more than 65 deep at byte 1":})")))),
            "chat.chat_template_kwargs: is not a JSON object");
}

TEST(RequestCodecTest, NamesThePartOfAChatThatIsWrong) {
  const auto refusal_of = [](const char* chat) {
    v1::GenerateRequest request;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(chat, request.mutable_chat()));
    return FieldOf(RefusalOf(request.SerializeAsString()));
  };
  EXPECT_EQ(refusal_of("messages {} messages {role: 'user' tool_calls {name: 'f'}}"),
            "chat.messages[1].tool_calls");
  EXPECT_EQ(refusal_of("messages {role: 'tool' reasoning: 'a'}"), "chat.messages[0].reasoning");
  EXPECT_EQ(refusal_of("messages {role: 'assistant' tool_calls {name: 'f'} tool_calls {}}"),
            "chat.messages[0].tool_calls[1].name");
  EXPECT_EQ(refusal_of("messages {other_fields: '[]'}"), "chat.messages[0].other_fields");
  EXPECT_EQ(refusal_of(R"(messages {other_fields: '{"role": "system"}'})"),
            "chat.messages[0].other_fields");
  EXPECT_EQ(refusal_of("tools {name: 'f'} tools {}"), "chat.tools[1].name");
  EXPECT_EQ(refusal_of("tool_choice {mode: 9}"), "chat.tool_choice.mode");
}

TEST(RequestCodecTest, AConstraintThatIsNotUnderstoodIsRefused) {
  EXPECT_EQ(FieldOf(RefusalOf(Field(1, "a") + Field(10, Field(15, "later")))), "constraint");
  EXPECT_EQ(FieldOf(RefusalOf(Field(1, "a") + Field(10, std::string("\x08\x00", 2)))),
            "constraint.json_object");
}

int64_t PeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  int64_t kib = 0;
  status >> kib;
  return kib * kKiB;
}

// `start`, then as many stop tokens as `max_ids` and `size` allow, and the rest in a string.
std::string FilledTo(int64_t size, std::string start, int64_t max_ids) {
  start += Field(4, Field(9, std::string(std::min(max_ids, size - std::ssize(start) - 16), 1)));
  return start + Field(6, std::string(size - std::ssize(start) - 5, 'a'));
}

// Each is at some of the limits, or is refused only once it has used up a chat's budget.
std::vector<std::string> CostliestRequests(int64_t size) {
  const int64_t count = std::min(kMaxListedObjects - 4, size / 32);
  std::string strings;
  for (const int number : {1, 2, 4, 5, 6, 7}) strings += Field(number, "");
  const std::string messages = Repeated(Field(1, strings), count);
  const std::string calls = Field(1, "assistant") + Repeated(Field(3, Field(2, "f")), count);
  const std::string object = R"({"a":[)" + Repeated("{},", size / 4) + "0]}";
  return {
      FilledTo(size, Field(1, "a") + Field(4, Repeated(Field(8, ""), count)), kMaxListedNumbers),
      FilledTo(size, Field(3, messages), kMaxListedNumbers),
      FilledTo(size, Field(3, messages), 0),
      FilledTo(size, Field(3, Field(1, calls)), 0),
      FilledTo(size, Field(3, Field(1, Field(7, object))), 0),
      FilledTo(size, Field(3, Field(5, Field(1, "f") + Field(3, object))), 0),
  };
}

TEST(RequestCodecTest, CostliestRequestsAreParsedWithinThePlan) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory is resident too";
#endif
  ConfigureAllocator();
  for (const int64_t size : {kSmallBodyBytes, 4 * kMiB}) {
    int64_t most_bytes = 0;
    for (const std::string& bytes : CostliestRequests(size)) {
      const absl::Status outcome = RefusalOf(bytes);  // Also loads the code.
      ASSERT_TRUE(outcome.ok() || MessageOf(outcome).find("too many values") != std::string::npos)
          << outcome;
      ReturnFreeHeap();
      ASSERT_TRUE(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);  // Resets the peak.
      const int64_t before = PeakResidentBytes();
      ASSERT_EQ(RefusalOf(bytes), outcome);
      most_bytes = std::max(most_bytes, PeakResidentBytes() - before);
    }
    RecordProperty(fmt::format("bytes_for_{}", size), static_cast<int>(most_bytes));
    EXPECT_GT(most_bytes, size);
    EXPECT_LE(most_bytes, GrpcParseBytes(size));
  }
}

TEST(RequestCodecTest, AChatMayHaveAsManyShortMessagesAsAListMay) {
  const std::string message = Field(1, Field(1, "user") + Field(2, "a"));
  EXPECT_TRUE(RefusalOf(Field(3, Repeated(message, kMaxListedObjects - 1))).ok());
}

// Entries that take the most bytes: the largest ids that a vocabulary can have.
std::vector<TokenLogprob> Entries(int num_positions, int num_top) {
  std::vector<TokenLogprob> entries(num_positions * LogprobsPerPosition(num_top));
  for (int i = 0; TokenLogprob& entry : entries) {
    entry = {.token = (1 << 28) - 1 - i, .logprob = -0.25F * static_cast<float>(i + 1)};
    ++i;
  }
  return entries;
}

class ReplyCodecTest : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(NumTop, ReplyCodecTest, testing::Values(0, 1, kMaxTopLogprobs));

TEST_P(ReplyCodecTest, AScoreInPiecesReadsAsOneMessageWithinItsCharge) {
  constexpr int kNumPositions = 3000;
  const int num_top = GetParam();
  const std::vector<TokenLogprob> entries = Entries(kNumPositions, num_top);
  const std::string bytes = EncodeScoreResponse({entries, num_top, 5}, {.num_prompt_tokens = 3005});
  EXPECT_LE(std::ssize(bytes), MaxLogprobsBytes(kNumPositions, num_top));

  v1::ScoreResponse response;
  ASSERT_TRUE(response.ParseFromString(bytes));
  std::vector<TokenLogprob> received;
  double sum = 0;
  for (const v1::TokenLogprob& position : response.logprobs()) {
    sum += position.logprob();
    received.push_back({position.token_id(), position.logprob()});
    for (const auto& top : position.top()) received.push_back({top.token_id(), top.logprob()});
  }
  EXPECT_TRUE(received == entries);
  EXPECT_EQ(response.sum(), sum);
  EXPECT_EQ(response.start(), 5);
  EXPECT_EQ(response.usage().prompt_tokens(), 3005);
}

TEST_P(ReplyCodecTest, PromptLogprobsComeInBoundedPiecesThatJoinUp) {
  const std::vector<TokenLogprob> entries = Entries(3000, GetParam());
  Positions unsent{entries, GetParam(), 1};
  int next_position = 1;
  while (!unsent.entries.empty()) {
    const std::string bytes = EncodePromptLogprobs(unsent.TakePiece(), "");
    EXPECT_LE(std::ssize(bytes), kMaxPieceBytes);
    v1::GenerateResponse response;
    ASSERT_TRUE(response.ParseFromString(bytes));
    ASSERT_EQ(response.prompt_logprobs().start(), next_position);
    next_position += response.prompt_logprobs().logprobs_size();
  }
  EXPECT_EQ(next_position, 3001);
}

TEST(TokenizeResponseTest, InPiecesReadsAsOneMessageWithinItsCharge) {
  constexpr int kVocabSize = 150'000;
  std::vector<TokenId> tokens(10'000);
  std::iota(tokens.begin(), tokens.end(), kVocabSize - 10'000);
  const std::string bytes = EncodeTokenizeResponse(tokens, kVocabSize);
  EXPECT_LE(std::ssize(bytes), MaxTokenizeResponseBytes(10'000, kVocabSize));
  v1::TokenizeResponse response;
  ASSERT_TRUE(response.ParseFromString(bytes));
  EXPECT_TRUE(std::ranges::equal(response.token_ids(), tokens));
}

}  // namespace
}  // namespace cistern::grpc_api
