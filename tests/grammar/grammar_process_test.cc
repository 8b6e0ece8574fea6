#include <absl/strings/str_join.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <random>
#include <regex>
#include <set>
#include <sstream>

#include "common/field_error.h"
#include "common/os/file.h"
#include "tests/grammar/grammar_client.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using nlohmann::json;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsSupersetOf;

// After the bytes come "ab", "abc" and "bc", then runs of "z" up to 4,096 long, then added tokens.
constexpr TokenId kAb = 256;
constexpr TokenId kAbc = 257;
constexpr TokenId kEnd = 271;
constexpr TokenId kCall = 272;
constexpr int kVocabSize = 300;

const Tokenizer& TestTokenizer() {
  static const std::unique_ptr<Tokenizer> tokenizer = [] {
    TokenizerRecipe recipe{.merges = {{"a", "b"}, {"ab", "c"}, {"b", "c"}},
                           .added_tokens = R"([{"id": 271, "content": "<end>", "special": true},
                                               {"id": 272, "content": "<call>", "special": true}])"};
    for (std::string run = "z"; run.size() < 4096; run += run) recipe.merges.emplace_back(run, run);
    return recipe.Build();
  }();
  return *tokenizer;
}

GrammarProcessOptions Options(int64_t memory_bytes = kGiB) {
  return {.vocab_size = kVocabSize,
          .memory_bytes = memory_bytes,
          .program = CISTERN_GRAMMAR_PATH,
          .restart_delay = std::chrono::milliseconds(1)};
}

GrammarPiece RegexPiece(std::string field, std::string text) {
  return {.kind = GrammarPiece::Kind::kRegex, .field = std::move(field), .text = std::move(text)};
}

// A structure gets past the checks that a piece must pass. The piece here only gives errors a
// field.
Grammar Structure(const json& format) { return {format.dump(), {RegexPiece("the_field", "a")}}; }
Grammar Ebnf(const std::string& text) {
  return Structure({{"type", "grammar"}, {"grammar", text}});
}

// Its first mask has to parse the longest run of "z" in every possible way.
Grammar Ambiguous() {
  return Ebnf(R"(root ::= x "!"
x ::= x x | x x x | "z")");
}

Grammar Words(int count, int seed = 0) {
  std::vector<std::string> words;
  std::mt19937_64 random(seed);
  while (std::ssize(words) < count) words.push_back(fmt::format(R"("w{:x}")", random()));
  return Ebnf("root ::= " + absl::StrJoin(words, " | "));
}

std::set<TokenId> Allowed(const absl::StatusOr<TokenMask>& mask) {
  EXPECT_THAT(mask, IsOk());
  std::set<TokenId> tokens;
  for (TokenId token = 0; mask.ok() && token < 32 * std::ssize(**mask); ++token) {
    if (((**mask)[token / 32] >> token % 32 & 1) != 0) tokens.insert(token);
  }
  return tokens;
}

MATCHER_P2(IsRefusal, field, text, "") {
  *result_listener << StatusOf(arg);
  return absl::IsInvalidArgument(StatusOf(arg)) && FieldOf(StatusOf(arg)) == field &&
         MessageOf(StatusOf(arg)).find(text) != std::string::npos;
}

class GrammarProcessTest : public ::testing::Test {
 protected:
  explicit GrammarProcessTest(GrammarProcessOptions options = Options())
      : client_(TestTokenizer(), std::move(options)) {}

  ChoiceId Open(Grammar grammar, uint8_t tenant = 0) {
    const RequestId request = client_.StartOpen(std::move(grammar), {kEnd}, tenant);
    EXPECT_THAT(client_.AwaitOpened(request), IsOk());
    return {request, 0};
  }

  absl::Status TryOpen(Grammar grammar) {
    return client_.AwaitOpened(client_.StartOpen(std::move(grammar), {kEnd}));
  }

  GrammarState CloseLast(ChoiceId choice) {
    client_.service().Close(choice.request);
    return client_.AwaitState([](const GrammarState& state) { return state.num_requests == 0; });
  }

  int Pid() {
    return client_.AwaitState([](const GrammarState&) { return true; }).pid;
  }

  GrammarClient client_;
};

class SmallGrammarProcessTest : public GrammarProcessTest {
 protected:
  SmallGrammarProcessTest() : GrammarProcessTest(Options(LeastGrammarProcessBytes(kVocabSize))) {}
};

TEST_F(GrammarProcessTest, MasksAreThoseOfARegularExpression) {
  const std::regex whole("(abc|bb)+c?");
  const std::regex prefix("(abc|bb)*(a|ab|b)?|(abc|bb)+c");
  const RequestId request = Open(Ebnf(R"(root ::= ("abc" | "bb")+ "c"?)")).request;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int choice = 0; choice < 10; ++choice) {
    std::string text;
    for (std::vector<TokenId> last; last != std::vector{kEnd};) {
      std::set<TokenId> expected;
      if (std::regex_match(text, whole)) expected.insert(kEnd);
      for (TokenId token = 0; token < kEnd; ++token) {
        const std::string longer = text + std::string(TestTokenizer().TokenBytes(token));
        if (std::regex_match(longer, prefix)) expected.insert(token);
      }
      ASSERT_EQ(Allowed(client_.Ask({request, choice}, last)), expected) << text;
      last = {*std::next(expected.begin(), static_cast<int>(random() % expected.size()))};
      text += TestTokenizer().TokenBytes(last[0]);
    }
  }
}

TEST_F(GrammarProcessTest, PiecesTakeTheirPlacesInTheStructure) {
  const ChoiceId choice = Open({R"({"type": "sequence", "elements": [{"type": "piece", "index": 1},
      {"type": "const_string", "value": "-"}, {"type": "piece", "index": 0}]})",
                                {RegexPiece("first", "[12]"), RegexPiece("second", "[xy]")}});
  EXPECT_THAT(Allowed(client_.Ask(choice, {})), ElementsAre('x', 'y'));
  EXPECT_THAT(Allowed(client_.Ask(choice, {'y', '-'})), ElementsAre('1', '2'));
}

TEST_F(GrammarProcessTest, ASpecialTokenIsAllowedOnlyWhereItIsNamed) {
  const ChoiceId choice = Open(Structure(json::parse(R"({"type": "sequence", "elements": [
      {"type": "tag", "begin": "[", "content": {"type": "any_text"}, "end": "]"},
      {"type": "token", "token": 272}, {"type": "const_string", "value": "<call>"}]})")));
  const std::set<TokenId> in_text = Allowed(client_.Ask(choice, {'['}));
  EXPECT_THAT(in_text, IsSupersetOf({TokenId{'<'}, kAbc}));
  EXPECT_LT(*in_text.rbegin(), kEnd);
  EXPECT_THAT(Allowed(client_.Ask(choice, {kAb, ']'})), ElementsAre(kCall));
  EXPECT_THAT(Allowed(client_.Ask(choice, {kCall})), ElementsAre('<'));
  EXPECT_THAT(client_.Ask({choice.request, 1}, {'[', kCall}),
              FailsWith("does not allow token 272"));
}

TEST_F(GrammarProcessTest, IdsBeyondTheTokenizerAreNeverAllowed) {
  const ChoiceId choice = Open(Structure({{"type", "any_tokens"}}));
  EXPECT_EQ(*Allowed(client_.Ask(choice, {})).rbegin(), kCall);
}

TEST_F(GrammarProcessTest, AStopTokenIsAllowedExactlyWhereTheGrammarMayEnd) {
  const RequestId request = client_.StartOpen(Ebnf("root ::= [xy] [xy]"), {'y', kEnd});
  ASSERT_THAT(client_.AwaitOpened(request), IsOk());
  EXPECT_THAT(Allowed(client_.Ask({request}, {'x'})), ElementsAre('x'));
  EXPECT_THAT(Allowed(client_.Ask({request}, {'x'})), ElementsAre('y', kEnd));
}

TEST_F(GrammarProcessTest, AMaskThatAllowsNothingIsAnError) {
  EXPECT_THAT(TryOpen(Structure({{"type", "token"}, {"token", kVocabSize - 1}})),
              IsRefusal("the_field", "cannot be satisfied"));
  const RequestId endless = client_.StartOpen(Ebnf(R"(root ::= "a")"), /*stop_tokens=*/{});
  ASSERT_THAT(client_.AwaitOpened(endless), IsOk());
  EXPECT_THAT(client_.Ask({endless}, {'a'}), IsRefusal("the_field", "cannot be satisfied"));
  EXPECT_THAT(client_.Ask({endless, 1}, {}), IsRefusal("the_field", "cannot be satisfied"));
}

TEST_F(GrammarProcessTest, EqualMasksInAReplyShareTheirWords) {
  const RequestId request = Open(Ebnf("root ::= [a-c]*")).request;
  std::vector<MaskQuery> queries(100);
  for (int choice = 0; choice < 100; ++choice) queries[choice] = {{request, choice}, {'a'}};
  client_.service().Query(queries);
  std::set<TokenMask> distinct;
  for (const MaskQuery& query : queries) distinct.insert(client_.AwaitMask(query.choice).value());
  EXPECT_LT(distinct.size(), queries.size());
}

TEST_F(GrammarProcessTest, GrammarsAreKeptForEachTenantAndNothingElseIs) {
  const ChoiceId first = Open(Words(3));
  EXPECT_THAT(client_.Ask(first, {}), IsOk());
  EXPECT_THAT(client_.Ask({first.request, 1}, {}), IsOk());
  EXPECT_EQ(client_.service().state().num_matchers, 2);
  client_.service().Close(Open(Words(3)).request);
  EXPECT_EQ(client_.AwaitState([](auto state) { return state.num_requests == 1; }).num_matchers, 2);

  const GrammarState after_one = CloseLast(first);
  EXPECT_EQ(after_one.num_matchers, 0);
  EXPECT_EQ(after_one.num_cached, 1);
  EXPECT_GT(after_one.cached_bytes, 0);
  EXPECT_EQ(CloseLast(Open(Words(3))).cached_bytes, after_one.cached_bytes);
  EXPECT_EQ(CloseLast(Open(Words(3), /*tenant=*/1)).num_cached, 2);
}

TEST_F(SmallGrammarProcessTest, TheGrammarThatWasUsedLeastRecentlyIsEvicted) {
  // No two have the same size, so the total is unchanged only if the grammar was there already.
  const auto use = [&](int index) { return CloseLast(Open(Words(400 + 10 * index, index))); };
  const auto is_kept = [&](int index) {
    const int64_t before = client_.service().state().cached_bytes;
    return use(index).cached_bytes == before;
  };
  int count = 0;
  while (use(count).num_cached == count + 1) {
    ++count;
    ASSERT_TRUE(is_kept(0));
  }
  EXPECT_GT(count, 2);
  EXPECT_TRUE(is_kept(0));
  EXPECT_FALSE(is_kept(1));
}

TEST_F(GrammarProcessTest, ARefusedPieceIsNamed) {
  EXPECT_THAT(TryOpen({R"({"type": "or", "elements": [{"type": "piece", "index": 0},
                                                      {"type": "piece", "index": 1}]})",
                       {RegexPiece("longer", "abcdefgh"), RegexPiece("broken", "(a")}}),
              IsRefusal("broken", ""));
  EXPECT_THAT(TryOpen({"{}", {RegexPiece("long", std::string(kMaxGrammarBytes, 'a'))}}),
              IsRefusal("long", "too large"));
}

TEST_F(SmallGrammarProcessTest, AGrammarThatKillsItsCompilerFailsAlone) {
  const ChoiceId bystander = Open(Ebnf("root ::= [a-c]*"));
  const int pid = Pid();
  Grammar deep = Words(1);
  deep.structure = std::string(100'000, '[') + std::string(100'000, ']');
  EXPECT_THAT(TryOpen(deep), IsRefusal("the_field", "nested too deeply"));
  EXPECT_THAT(TryOpen(Words(50'000)), IsRefusal("the_field", "too large to compile"));
  EXPECT_THAT(Allowed(client_.Ask(bystander, {})), Contains(kAbc));
  EXPECT_EQ(CloseLast(bystander).pid, pid);
}

TEST_F(GrammarProcessTest, ACostlyCompileFailsAloneAndHoldsNobodyUp) {
  // XGrammar takes quadratic time to merge a common prefix.
  std::string text = "root ::= a b c d e\n";
  for (const char rule : std::string("abcde")) {
    text += fmt::format("{0} ::= \"{1}x\" | \"{1}y\"\n", rule, std::string(20'000, rule));
  }
  const RequestId costly = client_.StartOpen(Ebnf(text));
  EXPECT_THAT(client_.Ask(Open(Words(1)), {}), IsOk());
  EXPECT_FALSE(client_.HasOpened(costly));
  EXPECT_THAT(client_.AwaitOpened(costly), IsRefusal("the_field", "too costly: compiling"));
}

TEST_F(GrammarProcessTest, ACostlyMaskFailsAloneAndHoldsNobodyUp) {
  const ChoiceId bystander = Open(Ebnf("root ::= [a-c]*"));
  const RequestId costly = client_.StartOpen(Ambiguous());
  const ChoiceId later = Open(Ebnf("root ::= [a-d]*"));
  for (int i = 0; i < 10; ++i) EXPECT_THAT(client_.Ask(bystander, {'a'}), IsOk());
  EXPECT_FALSE(client_.HasOpened(costly));
  EXPECT_THAT(client_.AwaitOpened(costly), IsRefusal("the_field", "too costly"));
  EXPECT_THAT(client_.Ask(later, {'d'}), IsOk());
}

TEST_F(GrammarProcessTest, MasksThatAreEachAffordableCannotGoOnBeingCostly) {
  const ChoiceId choice = Open(Ebnf(R"(root ::= root root | root root root | "a")"));
  absl::Status status;
  while (status.ok()) status = client_.Ask(choice, std::vector<TokenId>(16, 'a')).status();
  EXPECT_THAT(status, IsRefusal("the_field", "too costly"));
}

TEST_F(GrammarProcessTest, ClosingStopsWhateverWasUnderWay) {
  const RequestId matching = client_.StartOpen(Ambiguous());
  const RequestId compiling = client_.StartOpen(Words(50'000));
  const ChoiceId last = Open(Words(1));
  const std::string path = fmt::format("/proc/{0}/task/{0}/children", Pid());
  // A compiler that is stopped goes only if it is killed.
  std::istringstream children(ReadFile(path).value());
  for (int child = 0; children >> child;) kill(child, SIGSTOP);
  client_.service().Close(matching);
  client_.service().Close(compiling);
  CloseLast(last);
  client_.AwaitState([&](auto) { return ReadFile(path).value_or("").empty(); });
  EXPECT_FALSE(client_.HasOpened(matching));
}

TEST_F(SmallGrammarProcessTest, WhenMemoryIsFullTheLargestRequestIsToldToRetry) {
  const ChoiceId small = Open(Ebnf("root ::= [a-c]*"));
  const ChoiceId large = Open(Ebnf("root ::= [a-d]*"));
  const absl::Status status = client_.Ask(large, std::vector<TokenId>(200'000, kAbc)).status();
  EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
  EXPECT_THAT(client_.Ask(small, {'a'}), IsOk());
}

TEST_F(SmallGrammarProcessTest, OneRequestThatFillsMemoryKeepsNoGrammarWaiting) {
  const ChoiceId large = Open(Ebnf("root ::= [a-d]*"));
  for (int seed = 0; client_.Ask(large, std::vector<TokenId>(2000, kAbc)).ok(); ++seed) {
    client_.service().Close(Open(Words(1, seed)).request);
  }
}

TEST_F(SmallGrammarProcessTest, JobsThatDoNotFitTogetherTakeTurns) {
  // Each opens small, and then needs a good part of the memory for as long as one mask takes.
  std::vector<MaskQuery> queries(40);
  for (MaskQuery& query : queries) {
    const std::string ending(&query - queries.data() + 1, '!');
    query = {Open(Ebnf(fmt::format(R"(root ::= "a" x "{}"
x ::= "z" x "y" | "z" x "w" | "z" x "v" | "")",
                                   ending))),
             {'a'}};
  }
  client_.service().Query(queries);
  for (const MaskQuery& query : queries) {
    EXPECT_EQ(Allowed(client_.AwaitMask(query.choice)).size(), 14);  // "!" and the runs of "z".
  }
}

TEST_F(SmallGrammarProcessTest, OnlyNewGrammarsThatAreLargeWaitForRoom) {
  std::set<RequestId> waiting;
  for (int seed = 0; seed < 100; ++seed) waiting.insert(client_.StartOpen(Words(400, seed)));
  // Together they would not fit. These two come after them all, and wait for none.
  Open(Words(1));
  EXPECT_THAT(client_.AwaitOpened(client_.StartOpen(Words(400), {}, 1, /*was_open=*/true)), IsOk());
  EXPECT_FALSE(client_.HasOpened(*waiting.rbegin()));
  while (!waiting.empty()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::erase_if(waiting, [&](RequestId request) {
      if (!client_.HasOpened(request)) return false;
      EXPECT_THAT(client_.AwaitOpened(request), IsOk());
      EXPECT_THAT(client_.Ask({request}, {}), IsOk());
      client_.service().Close(request);
      return true;
    });
  }
}

TEST_F(SmallGrammarProcessTest, SmallGrammarsLeaveRoomForALargeOne) {
  // They hold more than large ones may, and less than makes small ones wait.
  for (int seed = 0; seed < 190; ++seed) Open(Words(1, seed));
  EXPECT_THAT(TryOpen(Words(400)), IsOk());
}

TEST_F(GrammarProcessTest, AKilledProcessIsReportedAndItsSuccessorGivesTheSameMask) {
  const Grammar grammar = Ebnf(R"(root ::= "[" root* "]" | "abc")");
  const ChoiceId before = Open(grammar);
  EXPECT_THAT(client_.Ask(before, {'['}), IsOk());
  const std::set<TokenId> mask = Allowed(client_.Ask(before, {kAb}));
  CloseLast(before);

  kill(Pid(), SIGKILL);
  const GrammarClient::Loss loss = client_.AwaitLoss();
  EXPECT_EQ(loss.culprit, std::nullopt);
  EXPECT_THAT(loss.cause, FailsWith("killed by signal 9"));
  EXPECT_EQ(client_.service().state().pid, 0);

  const RequestId dropped = client_.StartOpen(grammar);
  client_.Begin();
  EXPECT_EQ(Allowed(client_.Ask(Open(grammar), {'[', kAb})), mask);
  EXPECT_FALSE(client_.HasOpened(dropped));
}

TEST_F(GrammarProcessTest, TheRequestThatAProcessDiesOfIsNamed) {
  // A signal that comes between two slices is nobody's doing, so this may take a second try.
  GrammarClient::Loss loss;
  RequestId costly;
  for (int attempt = 0; attempt < 20 && !loss.culprit; ++attempt) {
    costly = client_.StartOpen(Ambiguous());
    Open(Words(1));
    std::this_thread::sleep_for(std::chrono::milliseconds(10 * attempt));
    kill(Pid(), SIGSEGV);
    loss = client_.AwaitLoss();
    client_.Begin();
  }
  EXPECT_EQ(loss.culprit, costly);
  EXPECT_THAT(loss.cause, IsRefusal("the_field", "crashed"));
}

TEST(GrammarClientTest, AFrozenProcessIsKilled) {
  GrammarProcessOptions options = Options();
  options.silence_timeout = std::chrono::seconds(2);
  GrammarClient client(TestTokenizer(), options);
  const int pid = client.AwaitState([](auto) { return true; }).pid;
  kill(pid, SIGSTOP);
  client.StartOpen(Words(1));
  EXPECT_THAT(client.AwaitLoss().cause, FailsWith("stopped answering"));
  EXPECT_NE(kill(pid, 0), 0);
}

TEST(GrammarClientTest, OpensFailUntilAProcessCanBeStarted) {
  const TempDir folder;
  GrammarProcessOptions options = Options();
  options.program = folder.path() / "program";
  std::filesystem::create_symlink("/bin/false", options.program);
  GrammarClient client(TestTokenizer(), options);
  EXPECT_TRUE(absl::IsUnavailable(client.AwaitOpened(client.StartOpen(Words(1)))));

  std::filesystem::remove(options.program);
  std::filesystem::create_symlink(CISTERN_GRAMMAR_PATH, options.program);
  client.AwaitState([](auto) { return true; });
  EXPECT_THAT(client.AwaitOpened(client.StartOpen(Words(1))), IsOk());
}

}  // namespace
}  // namespace cistern
