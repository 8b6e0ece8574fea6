#include "scheduler/text/reply/reply_parser.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "tests/scheduler/text/reply/read_reply.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"
#include "tests/support/heap_use.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;
using Kind = ReplyPart::Kind;

ReplyPart Reasoning(std::string text) { return {Kind::kReasoning, std::move(text)}; }
ReplyPart Answer(std::string text) { return {Kind::kAnswer, std::move(text)}; }
ReplyPart Call(std::string name) { return {Kind::kCall, std::move(name)}; }
ReplyPart Arguments(std::string text) { return {Kind::kArguments, std::move(text)}; }

std::string Hermes(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
}

std::string Xml(const std::string& key, const std::string& value) {
  return "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
         "\n</parameter>\n</function>\n</tool_call>";
}

class ReplyParserTest : public testing::Test {
 protected:
  ReplyParserTest() {
    rules_.thinking = Thinking::kPossible;
    rules_.reasoning = &ReasoningSyntaxes().front();
    rules_.tool_names = {"f", "f2"};
    Use("hermes");
  }

  void Use(std::string_view name) {
    rules_.calls = &*std::ranges::find(CallSyntaxes(), name, [](auto& s) { return s.names[0]; });
  }

  std::vector<TokenId> Encode(std::string_view text) const {
    return tokenizer_->Encode(text).value();
  }

  ReplyRead Read(std::string_view text, TextOptions options = {}) const {
    return ReadReply(rules_, TextRules(*tokenizer_, std::move(options)), Encode(text));
  }

  ReplyParts PartsOf(std::string_view text) const { return Read(text).parts; }

  std::unique_ptr<Tokenizer> tokenizer_ =
      TokenizerRecipe{.added_tokens = R"([{"content": "<tool_call>", "special": true},
          {"content": "</tool_call>", "special": true}, {"content": "<think>", "special": true},
          {"content": "</think>", "special": true}, {"content": "<s>", "special": true}])"}
          .Build();
  ReplyRules rules_;
};

TEST_F(ReplyParserTest, AReplyWithNoMarkerIsUnchanged) {
  for (const std::string text : {" \n a <tool_ b <thin\n\n", "\n", "<", "é <b>  <"}) {
    EXPECT_THAT(PartsOf(text), ElementsAre(Answer(text)));
  }
}

TEST_F(ReplyParserTest, WhiteSpaceAroundMarkersIsDropped) {
  const ReplyRead read =
      Read("\n<think>\nA\n\nB\n</think>\n\nC \n" + Hermes("{}") + "\n" + Hermes("{ }") + "\n");
  EXPECT_THAT(read.parts, ElementsAre(Reasoning("A\n\nB"), Answer("C"), Call("f"), Arguments("{}"),
                                      Call("f"), Arguments("{ }")));
  EXPECT_TRUE(read.has_whole_calls);
}

TEST_F(ReplyParserTest, MarkersAreTextInAStringAndCallsAreTextInTheReasoning) {
  const std::string arguments = R"({"a": "}\n</tool_call><tool_call>\"}</think>"})";
  EXPECT_THAT(PartsOf(Hermes(arguments)), ElementsAre(Call("f"), Arguments(arguments)));
  EXPECT_THAT(Read("<think>" + Hermes("{}"), {.skip_special_tokens = false}).parts,
              ElementsAre(Reasoning(Hermes("{}"))));
}

TEST_F(ReplyParserTest, WhatOnlyLooksLikeACallIsTheAnswer) {
  for (const std::string text :
       {"a\n<tool_call> b", R"(<tool_call>{"name": "g", "arguments": {}})",
        R"(<tool_call>{"name": "f", "arguments": "{}"})", R"(<tool_call>{"name": "f2)"}) {
    const ReplyRead read = Read(text);
    EXPECT_THAT(read.parts, ElementsAre(Answer(text)));
    EXPECT_FALSE(read.has_whole_calls);
  }
  EXPECT_THAT(PartsOf("<tool_call>" + Hermes("{}")),
              ElementsAre(Answer("<tool_call>"), Call("f"), Arguments("{}")));
}

TEST_F(ReplyParserTest, NothingIsLostWhereverACallIsCutShort) {
  const std::string arguments = R"({"a": [1.5e3, true, "\u00e9\\"], "b": {}})";
  const std::string whole = Hermes(arguments);
  const size_t begin = whole.find(arguments);
  for (size_t size = 1; size <= whole.size(); ++size) {
    const ReplyRead read = Read(whole.substr(0, size));
    if (size <= begin) {
      EXPECT_THAT(read.parts, ElementsAre(Answer(whole.substr(0, size))));
    } else {
      EXPECT_THAT(read.parts, ElementsAre(Call("f"), Arguments(arguments.substr(0, size - begin))));
    }
    EXPECT_EQ(read.has_whole_calls, size >= begin + arguments.size());
  }
}

TEST_F(ReplyParserTest, NearlyJsonIsMendedAndTheRestBreaksOff) {
  EXPECT_THAT(PartsOf(Hermes("{'a': [True, None], 'b': 'it\\'s \"\\d\"\n'}")),
              ElementsAre(Call("f"), Arguments(R"({"a": [true, null], "b": "it's \"\\d\"\n"})")));
  const ReplyRead read = Read(R"(<tool_call>{"name": "f", "arguments": {"a": 01})");
  EXPECT_THAT(read.parts, ElementsAre(Call("f"), Arguments(R"({"a": 0)"), Answer("1}")));
  EXPECT_FALSE(read.has_whole_calls);
}

TEST_F(ReplyParserTest, AnXmlValueHasTheTypeThatItsSchemaAllows) {
  Use("qwen3_xml");
  rules_.parameter_types.Add("f", R"({"$ref": "#/$defs/root", "$defs": {
      "word": {"enum": ["1", "true"]}, "loop": {"$ref": "#/$defs/loop"},
      "root": {"properties": {"text": {"type": "string"}, "word": {"$ref": "#/$defs/word"},
                              "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                              "id": {"type": ["integer", "string"]}, "list": {"type": "array"},
                              "loop": {"$ref": "#/$defs/loop"}}}}})");
  rules_.parameter_types.Seal();
  const std::string long_list = "[\"" + std::string(300, 'x') + "</parameter>\"]";
  const std::array<std::string, 3> cases[] = {
      {"text", "\n 1 \n", R"("\n 1 \n")"},
      {"text", "", R"("")"},
      {"text", "</function></tool_call>", R"("</function></tool_call>")"},
      {"word", "true", R"("true")"},
      {"maybe", "None", "null"},
      {"maybe", "nullable", R"("nullable")"},
      {"maybe", "'tis so", R"("'tis so")"},
      {"other", "['tis so", R"("['tis so")"},
      {"maybe", "7", R"("7")"},
      {"id", "7", "7"},
      {"id", "7.5", R"("7.5")"},
      {"id", "7 b", R"("7 b")"},
      {"list", R"(["</parameter>"])", R"(["</parameter>"])"},
      {"list", long_list, long_list},
      {"loop", "{'a': 1}", R"({"a": 1})"},
      {"other", "[note] \"a\"", R"("[note] \"a\"")"},
      {"other", "\"a\"", R"("\"a\"")"}};
  for (const auto& [key, value, json] : cases) {
    const ReplyPart arguments = Arguments(fmt::format(R"({{"{}": {}}})", key, json));
    const ReplyRead read = Read(Xml(key, value) + Xml(key, value));
    EXPECT_THAT(read.parts, ElementsAre(Call("f"), arguments, Call("f"), arguments));
    EXPECT_TRUE(read.has_whole_calls);
  }
}

TEST_F(ReplyParserTest, WhatFollowsABrokenXmlValueIsKept) {
  Use("qwen3_xml");
  EXPECT_THAT(PartsOf(R"(<tool_call><function=f><parameter=a>["</parameter>b" é)"),
              ElementsAre(Call("f"), Arguments(R"({"a": ["</parameter>b" )"), Answer("é")));
}

TEST_F(ReplyParserTest, ABareCallIsAllOfTheReply) {
  Use("llama3_json");
  const std::string call = R"({"name": "f", "parameters": {}})";
  EXPECT_THAT(PartsOf(call), ElementsAre(Call("f"), Arguments("{}")));
  for (const std::string& text : {"Say " + call, std::string(R"( {"name": "f", "age": 3})")}) {
    EXPECT_THAT(PartsOf(text), ElementsAre(Answer(text)));
  }
}

TEST_F(ReplyParserTest, ACallWithinAConstrainedAnswerIsText) {
  rules_.is_constrained = true;
  const std::string text = "\"" + Hermes("{}") + "\" ";
  EXPECT_THAT(Read(text, {.skip_special_tokens = false}).parts, ElementsAre(Answer(text)));
}

TEST_F(ReplyParserTest, OnlyTheAnswerIsSearchedForStopStrings) {
  const ReplyRead read =
      Read("<think>END</think>E" + Hermes(R"({"END": 1})") + "ND a END b", {.stop = {"END"}});
  EXPECT_THAT(read.parts, ElementsAre(Reasoning("END"), Answer("E"), Call("f"),
                                      Arguments(R"({"END": 1})"), Answer("ND a ")));
  EXPECT_EQ(read.stop_string, "END");
  EXPECT_THAT(Read("<think>a<s></think>b<s>c", {.stop = {"<s>"}}).parts,
              ElementsAre(Reasoning("a"), Answer("b")));
  EXPECT_THAT(Read("a b c", {.stop = {"b", "c"}, .min_tokens = 3}).parts,
              ElementsAre(Answer("a b ")));
}

TEST_F(ReplyParserTest, ReasoningTokensAreCountedWithTheirMarkers) {
  const TextRules text_rules(*tokenizer_, {});
  for (const auto& [text, count] : {std::pair("<think>ab</think>\n\ncd", 4), {"abc", 0}}) {
    ReplyParser parser(rules_, text_rules);
    ReplyParts parts;
    for (const TokenId token : Encode(text)) parser.Append(token, parts);
    EXPECT_EQ(parser.num_reasoning_tokens(), count);
  }
}

TEST_F(ReplyParserTest, ALongReplyIsNeverHeld) {
  Use("qwen3_xml");
  const TextRules text_rules(*tokenizer_, {});
  const std::string spaces(20'000, '\n');
  for (const std::string& text :
       {spaces, "<think>a" + spaces, "<tool_call>" + spaces, Xml("a", spaces),
        Xml(std::string(20'000, 'k'), "[\"" + spaces), Xml("a", std::string(20'000, '[')),
        "<tool_call><function=" + std::string(20'000, 'f')}) {
    const std::vector<TokenId> tokens = Encode(text);
    const int64_t before = Heap().peak_bytes = Heap().live_bytes;
    ReplyParser parser(rules_, text_rules);
    ReplyParts parts;
    for (const TokenId token : tokens) {
      parts.clear();
      parser.Append(token, parts);
    }
    EXPECT_LE(Heap().peak_bytes - before, ReplyParser::MemoryBytes(rules_, text_rules));
  }
}

}  // namespace
}  // namespace cistern
