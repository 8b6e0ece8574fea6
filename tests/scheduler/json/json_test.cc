#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <bit>
#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "common/utf8.h"
#include "scheduler/json/reader.h"
#include "scheduler/json/writer.h"
#include "tests/scheduler/json/json_tree.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using Json = nlohmann::json;

TEST(JsonReader, ReadsWhatAnotherParserReads) {
  for (const std::string_view text : {
           "null",
           " \t\r\n true \n",
           "[]",
           "{ }",
           R"([ [ ], { } ,[[ 1 ]] , "]" ,"\\", "\"}", false ])",
           R"({"a" : {"b":[1,{"c":null}]} , "":"", "a,:":"x", "\u0061":2})",
           R"("\"\\\/\b\f\n\r\t\u0000\u00e9\uFFFF\ud83d\ude00 é😀")",
           "[0,-0,-1.5,1E2,1e+2,2.5e-3,1e-400,0.1234567890123456789012]",
           "[9223372036854775807,-9223372036854775808,18446744073709551615,18446744073709551616]",
       }) {
    const absl::StatusOr<JsonValue> value = JsonValue::Parse(text);
    ASSERT_THAT(value, IsOk()) << text;
    EXPECT_EQ(ToTree(*value), Json::parse(text));
  }
}

TEST(JsonReader, RefusesWhatAnotherParserRefuses) {
  const std::vector<std::string_view> structure = {
      "", " ", "nul", "True", "NaN", "[", "[1,]", "[,1]", "[1 2]", "[1}", "{1:2}", "{} {}"};
  const std::vector<std::string_view> objects = {R"({"a"})", R"({"a":})", R"({"a":1,})"};
  const std::vector<std::string_view> numbers = {"01", "+1", "-", "1.", ".5", "1e", "1e+-1", "0x1"};
  const std::vector<std::string_view> strings = {
      "\"", "\"\\", "\"\n\"", R"("\x")", R"("\u12")", R"("\u+123")", "\"\xFF\"", "\"\xC0\x80\""};
  const std::vector<std::string_view> surrogates = {R"("\ud800")", R"("\udc00\udc00")",
                                                    R"("\ud800\u0041")", "\"\xED\xA0\x80\""};
  for (const auto& texts : {structure, objects, numbers, strings, surrogates}) {
    for (const std::string_view text : texts) {
      EXPECT_FALSE(Json::accept(text)) << text;
      EXPECT_THAT(JsonValue::Parse(text), FailsWith("at byte")) << text;
    }
  }
}

RC_GTEST_PROP(JsonReader, AgreesWithAnotherParserOnShuffledPieces, ()) {
  const auto piece = rc::gen::element<std::string>("[", "]", "{", "}", ",", " ", "\"k\":", "1",
                                                   "\"\\\"\"", "null", "[]", "{}", "-2.5");
  for (int round = 0; round < 50; ++round) {
    std::string text = "[";
    for (int count = *rc::gen::inRange(0, 7); count > 0; --count) text += *piece;
    text += "]";
    const absl::StatusOr<JsonValue> value = JsonValue::Parse(text);
    RC_ASSERT(value.ok() == Json::accept(text));
    if (value.ok()) RC_ASSERT(ToTree(*value).dump() == Json::parse(text).dump());
  }
}

TEST(JsonReader, AnErrorNamesTheOutermostFieldThatItLiesIn) {
  EXPECT_THAT(JsonValue::Parse("{\"n\":1,\"stop\":[{\"a\":\"\xFF\"}]}"),
              FailsWith("stop: invalid UTF-8"));
  EXPECT_THAT(JsonValue::Parse(R"({"n":1,})"), FailsWith("body: invalid JSON at byte 7"));
}

TEST(JsonReader, NestingIsBounded) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_THAT(JsonValue::Parse(nested(kMaxJsonDepth)), IsOk());
  EXPECT_THAT(JsonValue::Parse(nested(kMaxJsonDepth + 1)), FailsWith("nested more than 32 deep"));
  EXPECT_THAT(JsonValue::Parse("{\"prompt\":" + nested(100000) + "}"), FailsWith("prompt: nested"));
}

TEST(JsonWriter, PutsCommasBetweenValuesOnly) {
  JsonWriter json;
  json.Raw("data: ").BeginObject().Key("a").BeginArray().Int(-1).Null().BeginObject().EndObject();
  json.Bool(true).String("x").EndArray().Key("b").Number(2).EndObject().Raw("\n").Int(3);
  EXPECT_EQ(json.Take(), "data: {\"a\":[-1,null,{},true,\"x\"],\"b\":2.0}\n3");
}

TEST(JsonWriter, EscapesEveryLineSeparator) {
  EXPECT_EQ(JsonWriter().String("\n\r\v\x1C\xC2\x85\u2028\u2029é").Take(),
            R"("\n\r\u000b\u001c\u0085\u2028\u2029é")");
}

TEST(JsonWriter, ANumberThatIsNotFiniteIsNull) {
  EXPECT_EQ(JsonWriter().Number(std::nan("")).Number(-INFINITY).Take(), "null,null");
}

RC_GTEST_PROP(JsonReader, ReadsAListOfIdsInOnePass, (std::vector<int32_t> ids, bool spaced)) {
  for (int32_t& id : ids) id = std::abs(id % 1'000'000'000);
  RC_ASSERT(JsonValue::Parse(Json(ids).dump(spaced ? 1 : -1))->AsIds() == ids);
}

TEST(JsonReader, OtherListsAreNotIds) {
  for (const char* text :
       {"[1,-2]", "[1.0]", "[1e2]", "[1000000000]", "[[1]]", R"([1,"2"])", "1"}) {
    EXPECT_FALSE(JsonValue::Parse(text)->AsIds()) << text;
  }
}

RC_GTEST_PROP(JsonWriter, NumbersReadBackWithTheSameBits, (uint64_t bits, int64_t integer)) {
  const double number = std::bit_cast<double>(bits * 0x9E3779B97F4A7C15);
  RC_PRE(std::isfinite(number));
  RC_ASSERT(Json::parse(JsonWriter().Number(number).Take()).get<double>() == number);
  RC_ASSERT(Json::parse(JsonWriter().Int(integer).Take()).get<int64_t>() == integer);
}

RC_GTEST_PROP(JsonWriter, ALongStringComesInBoundedPieces, (const std::string& bytes)) {
  std::string text;
  while (text.size() < 3 * kPieceBytes) text += ToValidUtf8(bytes) + "\u2028😀";
  JsonWriter json;
  ReplyCoroutine writing = WriteLongString(json, text);
  std::string written;
  for (Progress progress = Progress::kMore; progress != Progress::kDone;) {
    progress = writing.Resume();
    const std::string piece = json.Take();
    RC_ASSERT(piece.size() < kPieceBytes + 1024);
    written += piece;
  }
  RC_ASSERT(Json::parse(written).get<std::string>() == text);
}

ReplyCoroutine WaitHolding(std::shared_ptr<int> steps) {
  ++*steps;
  co_yield Progress::kWaiting;
  ++*steps;
}

ReplyCoroutine WaitTwice(const std::shared_ptr<int>& steps) {
  co_yield WaitHolding(steps);
  co_yield ReplyCoroutine();
  co_yield WaitHolding(steps);
}

TEST(ReplyCoroutine, PartsRunInOrderAndPassOnTheirPauses) {
  const auto steps = std::make_shared<int>(0);
  ReplyCoroutine writing = WaitTwice(steps);
  EXPECT_EQ(*steps, 0);
  EXPECT_EQ(writing.Resume(), Progress::kWaiting);
  EXPECT_EQ(writing.Resume(), Progress::kWaiting);
  EXPECT_EQ(*steps, 3);
  EXPECT_EQ(writing.Resume(), Progress::kDone);
  EXPECT_EQ(steps.use_count(), 1);
}

TEST(ReplyCoroutine, DroppingItPartWayFreesWhatItsPartsHold) {
  const auto steps = std::make_shared<int>(0);
  ReplyCoroutine writing = WaitTwice(steps);
  writing.Resume();
  EXPECT_EQ(steps.use_count(), 2);
  writing = {};
  EXPECT_EQ(steps.use_count(), 1);
}

}  // namespace
}  // namespace cistern
