#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <variant>

#include "common/field_error.h"
#include "scheduler/dialects/http_error.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "scheduler/dialects/openai/completion.h"
#include "scheduler/dialects/sglang/generate.h"
#include "scheduler/dialects/tokenizer_request.h"
#include "scheduler/engine/request/validator.h"
#include "tests/scheduler/engine/byte_model.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Optional;
using ::testing::Pair;
using Ids = std::vector<TokenId>;

// `fields` is the inside of the body's object.
template <typename Parser>
auto ParseWith(Parser parser, const std::string& fields) {
  const std::string text = "{" + fields + "}";
  return parser(JsonValue::Parse(text).value(), "served", /*ignore_unknown=*/false);
}

absl::StatusOr<ParsedRequest> Completion(const std::string& fields) {
  return ParseWith(openai::ParseCompletion, R"("prompt":"p",)" + fields);
}

absl::StatusOr<ParsedRequest> ChatCompletion(const std::string& fields) {
  return ParseWith(openai::ParseChatCompletion,
                   R"("messages":[{"role":"user","content":"p"}],)" + fields);
}

absl::StatusOr<ParsedRequest> Generate(const std::string& fields) {
  return ParseWith(sglang::ParseGenerate, R"("text":"p",)" + fields);
}

Chat ChatOf(const std::string& fields) {
  return std::get<Chat>(ChatCompletion(fields).value().draft.prompts.at(0));
}

MATCHER_P(NamesField, field, "") {
  *result_listener << StatusOf(arg);
  return FieldOf(StatusOf(arg)) == field;
}

TEST(OpenAiRequest, EverySamplingFieldReachesTheDraft) {
  const RequestDraft draft = Completion(R"("max_tokens":1, "min_tokens":2, "n":3, "top_k":4,
      "temperature":0.5, "top_p":0.25, "min_p":0.125, "seed":18446744073709551615,
      "repetition_penalty":1.5, "presence_penalty":-1, "frequency_penalty":2, "logprobs":5,
      "logit_bias":{"7":-3.5}, "stop":["a","b"], "stop_token_ids":[8,9], "ignore_eos":true,
      "include_stop_str_in_output":true, "skip_special_tokens":false, "add_special_tokens":false,
      "cache_salt":"salt", "request_id":"id", "stream":true)")
                                 .value()
                                 .draft;
  const SamplingDraft& s = draft.sampling;
  EXPECT_THAT((std::vector{s.max_tokens, s.min_tokens, s.n, s.top_k, s.logprobs}),
              ElementsAre(1, 2, 3, 4, 5));
  EXPECT_THAT((std::vector{s.temperature, s.top_p, s.min_p}), ElementsAre(0.5, 0.25, 0.125));
  EXPECT_THAT((std::vector{s.repetition_penalty, s.presence_penalty, s.frequency_penalty}),
              ElementsAre(1.5, -1.0, 2.0));
  EXPECT_EQ(s.seed, UINT64_MAX);
  EXPECT_THAT(s.logit_bias, ElementsAre(Pair(7, -3.5)));
  EXPECT_THAT(s.stop, ElementsAre("a", "b"));
  EXPECT_THAT(s.stop_token_ids, ElementsAre(8, 9));
  EXPECT_TRUE(s.ignore_eos && s.include_stop_str_in_output && !s.skip_special_tokens);
  EXPECT_EQ(draft.add_special_tokens, false);
  EXPECT_EQ(draft.cache_salt, "salt");
  EXPECT_EQ(draft.request_id, "id");
  EXPECT_TRUE(draft.stream);
}

TEST(OpenAiRequest, NullMeansUnset) {
  const std::string nulls = R"("max_tokens":null, "seed":null, "stream":null, "unheard_of":null)";
  const RequestDraft draft = Completion(nulls).value().draft;
  EXPECT_EQ(draft.sampling.max_tokens, 16);
  EXPECT_EQ(draft.sampling.seed, std::nullopt);
  EXPECT_FALSE(draft.stream);
  EXPECT_EQ(ChatCompletion(nulls).value().draft.sampling.max_tokens, std::nullopt);
  EXPECT_EQ(Generate(R"("sampling_params":null)").value().draft.sampling.max_tokens, 128);
}

TEST(OpenAiRequest, TheLastOfTwoFieldsCountsHoweverItIsSpelled) {
  EXPECT_EQ(Completion(R"("n":"bad", "\u006e":2.0)").value().draft.sampling.n, 2);
  EXPECT_EQ(Completion(R"("n":2, "n":null)").value().draft.sampling.n, std::nullopt);
}

TEST(OpenAiRequest, APromptTakesFourShapes) {
  const auto prompts = [](const std::string& prompt) {
    return Completion("\"prompt\":" + prompt).value().draft.prompts;
  };
  EXPECT_EQ(std::get<std::string>(prompts(R"("a")").at(0)), "a");
  EXPECT_EQ(std::get<std::string>(prompts(R"(["a","b"])").at(1)), "b");
  EXPECT_EQ(std::get<Ids>(prompts("[1,2]").at(0)), (Ids{1, 2}));
  EXPECT_EQ(std::get<Ids>(prompts("[[1],[2,3]]").at(1)), (Ids{2, 3}));
}

TEST(OpenAiRequest, AWrongTypeOrAnUnsupportedValueNamesItsField) {
  const std::vector<std::pair<std::string, std::string>> cases = {{"prompt", "null"},
                                                                  {"prompt", "1"},
                                                                  {"prompt", R"([1,"a"])"},
                                                                  {"prompt", R"(["a",1])"},
                                                                  {"prompt", "[4294967297]"},
                                                                  {"prompt", "[[[1]]]"},
                                                                  {"n", "1.5"},
                                                                  {"n", "true"},
                                                                  {"max_tokens", "1e30"},
                                                                  {"temperature", R"("0")"},
                                                                  {"stream", "1"},
                                                                  {"logprobs", "true"},
                                                                  {"stop", "[1]"},
                                                                  {"stop_token_ids", "1"},
                                                                  {"logit_bias", "[]"},
                                                                  {"logit_bias", R"({"the":1})"},
                                                                  {"model", "1"},
                                                                  {"stream_options", "true"},
                                                                  {"best_of", "2"},
                                                                  {"suffix", R"("s")"},
                                                                  {"use_beam_search", "true"},
                                                                  {"response_format", R"("json")"},
                                                                  {"guided_json", "[]"},
                                                                  {"temprature", "0"}};
  for (const auto& [field, value] : cases) {
    EXPECT_THAT(Completion(fmt::format("\"{}\":{}", field, value)), NamesField(field)) << value;
  }
  EXPECT_THAT(Completion(R"("stream":true, "prompt_logprobs":1)"), NamesField("prompt_logprobs"));
  EXPECT_THAT(ChatCompletion(R"("tools":[{}])"), NamesField("tools[0].function"));
  EXPECT_THAT(ChatCompletion(R"("tool_choice":"always")"), NamesField("tool_choice"));
  EXPECT_THAT(ChatCompletion(R"("top_logprobs":1)"), NamesField("top_logprobs"));
  EXPECT_THAT(ChatCompletion(R"("messages":[{"content":""}])"), NamesField("messages[0].role"));
  EXPECT_THAT(ChatCompletion(R"("messages":[{"role":"user","content":[{"type":"image_url"}]}])"),
              NamesField("messages[0].content[0].type"));
}

TEST(OpenAiRequest, NeutralAndHarmlessFieldsPass) {
  EXPECT_THAT(Completion(R"("n":2, "best_of":2, "suffix":"", "length_penalty":1.0, "user":"u")"),
              IsOk());
  EXPECT_THAT(ChatCompletion(R"("response_format":{ "type" : "text" }, "tools":[ ], "store":true,
      "tool_choice":"auto", "metadata":{"a":"b"}, "modalities":["text"], "logprobs":false)"),
              IsOk());
}

TEST(OpenAiRequest, OnlyTheServedModelIsFound) {
  EXPECT_THAT(Completion(R"("model":"served")"), IsOk());
  const HttpError error = ToHttpError(Completion(R"("model":"other")").status());
  EXPECT_EQ(error.status, 404);
  EXPECT_EQ(error.param, "model");
}

TEST(OpenAiRequest, EchoScoresThePromptOnlyWithLogprobsAndChargesForItsText) {
  const std::string echo = fmt::format(R"("echo":true, "prompt":"{}")", std::string(5000, 'a'));
  EXPECT_FALSE(Completion(echo).value().draft.prompt_logprobs);
  const ServedModel model = ByteModel();
  const ParsedRequest parsed = Completion(echo).value();
  const Validator validator(model, {.num_blocks = 512, .max_model_len = 8192}, {});
  EXPECT_GE(parsed.writer->HeldBytes(validator.Validate(parsed.draft).value()), 5000);
  EXPECT_EQ(Completion(echo + R"(,"logprobs":3)").value().draft.prompt_logprobs.value().top, 3);
}

TEST(ChatRequest, TextPartsAreJoinedAndOtherFieldsKept) {
  const Chat chat = ChatOf(R"("messages":[
      {"role":"user", "content":[{"type":"text","text":"a"}, {"type":"text","text":"b"}]},
      {"role":"assistant", "content":null, "name":"x", "tool_calls":null}])");
  EXPECT_EQ(chat.messages.at(0).content, "a\nb");
  EXPECT_EQ(chat.messages.at(1).content, std::nullopt);
  ASSERT_EQ(chat.messages.at(1).other_fields.size(), 1);
  EXPECT_EQ(jinja::Find(chat.messages.at(1).other_fields, "name")->as_string(), "x");
}

TEST(ChatRequest, TemplateValuesKeepTheirOrderAndTypes) {
  const jinja::Dict kwargs =
      ChatOf(R"("chat_template_kwargs":{"z":0, "a":[1, 1.0, null], "z":false})").template_kwargs;
  ASSERT_EQ(kwargs.size(), 2);
  EXPECT_EQ(kwargs[0].first.as_string(), "z");
  EXPECT_TRUE(kwargs[0].second.is(jinja::Value::Kind::kBool));
  const jinja::List& list = kwargs[1].second.as_list();
  EXPECT_TRUE(list.at(0).is(jinja::Value::Kind::kInt));
  EXPECT_TRUE(list.at(1).is(jinja::Value::Kind::kFloat));
  EXPECT_TRUE(list.at(2).is(jinja::Value::Kind::kNone));
}

TEST(ChatRequest, MaxCompletionTokensWins) {
  const auto request = ChatCompletion(R"("max_completion_tokens":2, "max_tokens":1)");
  EXPECT_EQ(request.value().draft.sampling.max_tokens, 2);
}

TEST(ChatRequest, AThinkingBudgetOfMinusOneIsNoLimit) {
  EXPECT_EQ(ChatCompletion(R"("thinking_token_budget":0)").value().draft.thinking_token_budget, 0);
  EXPECT_EQ(ChatCompletion(R"("thinking_token_budget":-1)").value().draft.thinking_token_budget,
            std::nullopt);
}

TEST(ConstraintFields, EachSpellingGivesItsKindItsFieldAndItsTextAsWritten) {
  using enum Constraint::Kind;
  struct Case {
    std::string fields;  // With @ for the schema.
    Constraint::Kind kind;
    std::string field;
    std::string text;
  };
  const std::string schema = R"({ "z": 1.50, "a": "\u00e9" })";
  const std::vector<Case> cases = {
      {R"("response_format":{"type":"json_object"})", kJsonObject, "response_format", ""},
      {R"("response_format":{"type":"json_schema",
          "json_schema":{"name":"n", "description":"d", "strict":false, "schema":@}})",
       kJsonSchema, "response_format.json_schema.schema", schema},
      {R"("response_format":{"type":"json_object", "schema":@})", kJsonSchema,
       "response_format.schema", schema},
      {R"("response_format":{"type":"text"}, "structured_outputs":{"json":@, "regex":null})",
       kJsonSchema, "structured_outputs.json", schema},
      {R"("structured_outputs":{"json":"{\"z\": 1}"})", kJsonSchema, "structured_outputs.json",
       R"({"z": 1})"},
      {R"("structured_outputs":{"json_object":true})", kJsonObject,
       "structured_outputs.json_object", ""},
      {R"("structured_outputs":{"regex":"\\d", "json_object":false})", kRegex,
       "structured_outputs.regex", R"(\d)"},
      {R"("structured_outputs":{"grammar":"g"})", kEbnf, "structured_outputs.grammar", "g"},
      {R"("guided_json":@)", kJsonSchema, "guided_json", schema},
      {R"("guided_regex":"r")", kRegex, "guided_regex", "r"},
      {R"("guided_grammar":"g")", kEbnf, "guided_grammar", "g"},
      {R"("json_schema":@, "grammar":"")", kJsonSchema, "json_schema", schema},
      {R"("regex":"r", "ebnf":"")", kRegex, "regex", "r"},
      {R"("ebnf":"g", "regex":"")", kEbnf, "ebnf", "g"},
      {R"("grammar":"g")", kEbnf, "grammar", "g"}};
  for (const Case& each : cases) {
    const std::string fields = absl::StrReplaceAll(each.fields, {{"@", schema}});
    SCOPED_TRACE(fields);
    const auto expect = [&](const absl::StatusOr<ParsedRequest>& request, const std::string& path) {
      EXPECT_THAT(request.value().draft.constraint,
                  Optional(FieldsAre(each.kind, path + each.field, each.text, IsEmpty())));
    };
    expect(Completion(fields), "");
    expect(ChatCompletion(fields), "");
    expect(Generate(R"("sampling_params":{)" + fields + "}"), "sampling_params.");
  }
  EXPECT_THAT(Completion(R"("structured_outputs":{"choice":["b","a"]})").value().draft.constraint,
              Optional(FieldsAre(kChoice, "structured_outputs.choice", "", ElementsAre("b", "a"))));
  EXPECT_FALSE(Completion(R"("structured_outputs":{}, "regex":"")").value().draft.constraint);
}

TEST(ConstraintFields, RefusalsNameTheirField) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("response_format":{})", "response_format.type"},
      {R"("response_format":{"type":"structural_tag", "format":{}})", "response_format.type"},
      {R"("response_format":{"type":"text", "schema":{}})", "response_format.schema"},
      {R"("response_format":{"type":"json_schema"})", "response_format.schema"},
      {R"("response_format":{"type":"json_schema", "json_schema":{"name":"n"}})",
       "response_format.json_schema.schema"},
      {R"("response_format":{"type":"json_schema", "json_schema":{"type":"object"}})",
       "response_format.json_schema.type"},
      {R"("structured_outputs":{"choice":"a"})", "structured_outputs.choice"},
      {R"("structured_outputs":{"choice":[1]})", "structured_outputs.choice"},
      {R"("structured_outputs":{"json":1})", "structured_outputs.json"},
      {R"("structured_outputs":{"whitespace_pattern":" "})",
       "structured_outputs.whitespace_pattern"},
      {R"("structured_outputs":{"json":{}, "regex":"a"})", "structured_outputs.regex"},
      {R"("response_format":{"type":"json_object"}, "guided_choice":["a"])", "guided_choice"}};
  for (const auto& [fields, field] : cases) EXPECT_THAT(Completion(fields), NamesField(field));
  EXPECT_THAT(Generate(R"("regex":"a")"), NamesField("regex"));
}

TEST(SglangRequest, ItsOwnNamesReachTheDraft) {
  const RequestDraft draft = Generate(R"("rid":"id", "return_logprob":true, "logprob_start_len":3,
      "top_logprobs_num":4, "sampling_params":{"max_new_tokens":5, "min_new_tokens":2,
      "sampling_seed":6, "no_stop_trim":true})")
                                 .value()
                                 .draft;
  EXPECT_EQ(draft.request_id, "id");
  EXPECT_EQ(draft.prompt_logprobs.value().start, 3);
  EXPECT_EQ(draft.prompt_logprobs.value().top, 4);
  EXPECT_EQ(draft.sampling.logprobs, 4);
  EXPECT_EQ(draft.sampling.max_tokens, 5);
  EXPECT_EQ(draft.sampling.min_tokens, 2);
  EXPECT_EQ(draft.sampling.seed, 6);
  EXPECT_TRUE(draft.sampling.include_stop_str_in_output);
}

TEST(SglangRequest, RefusalsNameTheirField) {
  EXPECT_THAT(Generate(R"("input_ids":[1])"), NamesField("text"));
  EXPECT_THAT(Generate(R"("text":[1])"), NamesField("text"));
  EXPECT_THAT(Generate(R"("text":null, "input_ids":"a")"), NamesField("input_ids"));
  EXPECT_THAT(Generate(R"("image_data":"a.png")"), NamesField("image_data"));
  EXPECT_THAT(Generate(R"("sampling_params":{"regex":1})"), NamesField("sampling_params.regex"));
}

TEST(TokenizerRequest, NeedsExactlyOneInput) {
  EXPECT_THAT(ParseWith(ParseTokenize, ""), NamesField("prompt"));
  EXPECT_THAT(ParseWith(ParseTokenize, R"("prompt":"a", "messages":[])"), NamesField("prompt"));
  EXPECT_THAT(ParseWith(ParseDetokenize, ""), NamesField("tokens"));
  EXPECT_EQ(ParseWith(ParseDetokenize, R"("tokens":[1,2])").value().tokens, (Ids{1, 2}));
}

TEST(HttpError, ALongMessageIsCutBetweenCharacters) {
  const HttpError error = ToHttpError(Invalid("{}é", std::string(999, 'a')));
  EXPECT_EQ(error.message, std::string(999, 'a') + "\uFFFD");
}

}  // namespace
}  // namespace cistern
