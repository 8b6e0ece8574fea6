// Errors and limits. What templates render is compared with transformers in test_chat_parity.py.
#include "scheduler/text/jinja/template.h"

#include <gmock/gmock.h>
#include <pthread.h>

#include <functional>

#include "tests/support/status_matchers.h"

namespace cistern::jinja {
namespace {

constexpr Limits kLimits{.max_text_bytes = 64 * kKiB, .max_live_bytes = kMiB, .max_steps = 500'000};

absl::StatusOr<std::string> Render(std::string_view source, const Dict& variables = {}) {
  ASSIGN_OR_RETURN(const auto parsed, Template::Parse(source));
  ASSIGN_OR_RETURN(Template::Output output, parsed->Render(variables, kLimits));
  return std::move(output.text);
}

std::string Repeat(std::string_view text, int count) {
  std::string out;
  for (int i = 0; i < count; ++i) out += text;
  return out;
}

// Runs `step` this many times on `n.v`, and then `last`.
std::string Iterated(std::string_view first, std::string_view step, int count,
                     std::string_view last = "") {
  return fmt::format(
      "{{% set n = namespace(v={}) %}}{{% for i in range({}) %}}{{% set n.v = {} %}}{{% endfor "
      "%}}{}",
      first, count, step, last);
}

void ExpectLimit(const std::string& source, const std::string& message) {
  const absl::Status status = Render(source).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kOutOfRange) << source;
  EXPECT_THAT(status, FailsWith(message)) << source;
}

void RunOnPromisedStack(std::function<void()> function) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  constexpr size_t kBytes = 16 * kStackBytes;
#else
  constexpr size_t kBytes = kStackBytes;
#endif
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  ASSERT_EQ(pthread_attr_setstacksize(&attributes, kBytes), 0);
  const auto run = [](void* argument) -> void* {
    (*static_cast<std::function<void()>*>(argument))();
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &function), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST(Template, NamesWhatIsUnsupportedWithItsLineEvenIfItNeverRuns) {
  const std::pair<std::string, std::string> cases[] = {
      {"{% include 'other' %}", "unsupported tag 'include'"},
      {"{{ f(*x) }}", "unsupported syntax: unpacking arguments with '*'"},
      {"{% for x in y recursive %}{% endfor %}", "unsupported syntax: a 'recursive' loop"},
      {"{{ 99999999999999999999 }}", "unsupported number '99999999999999999999'"},
      {"{{ '\\ud800' }}", "an escape in a string names no character"},
      {"{{ x ? y }}", "unexpected character '?'"},
      {"{{ 'x }}", "a string is not closed"},
      {"{# x", "a comment is not closed"},
      {"{% endfor %}", "unexpected tag 'endfor'"},
      {"{% continue %}", "'continue' is not directly inside a loop"},
  };
  for (const auto& [source, message] : cases) {
    EXPECT_THAT(Template::Parse("{% if false -%}\r\n\n" + source + "\n{% endif %}"),
                FailsWith("line 3: " + message));
  }
  EXPECT_THAT(Template::Parse("{% for x in y %}"), FailsWith("expected 'endfor'"));
}

TEST(Template, NamesAnUnknownFilterOrTestAtOnceUnlessAConditionGuardsIt) {
  const std::pair<std::string, std::string> cases[] = {
      {"{{ x | wordwrap }}", "line 2: unsupported filter 'wordwrap'"},
      {"{{ x is escaped }}", "line 2: unsupported test 'escaped'"}};
  const Limits limits{.max_text_bytes = kKiB, .max_live_bytes = kMiB, .max_steps = 1000};
  for (const auto& [source, message] : cases) {
    EXPECT_THAT(Template::Parse("{% for x in y %}\n" + source + "{% endfor %}"),
                FailsWith(message));
    const auto guarded = Template::Parse("{% if x %}\n" + source + "{% endif %}").value();
    EXPECT_THAT(guarded->Render({{"x", false}}, limits), IsOk());
    EXPECT_THAT(guarded->Render({{"x", true}}, limits), FailsWith(message));
  }
}

TEST(Template, RefusesASourceThatIsTooLongOrNotUtf8) {
  EXPECT_THAT(Template::Parse(std::string(kMaxSourceBytes + 1, 'a')),
              FailsWith("over 262144 bytes"));
  EXPECT_THAT(Template::Parse("\xFF"), FailsWith("not valid UTF-8"));
}

TEST(Template, RaisingGivesTheTemplatesOwnMessage) {
  EXPECT_EQ(Render("{{ raise_exception('No ' ~ x) }}", {{"x", 1}}).status(), Invalid("No 1"));
}

TEST(Template, AnEvaluationErrorNamesItsLine) {
  EXPECT_EQ(Render("{% macro m() %}\n{{ 1 }}{% endmacro %}\n{{ m() ~ user.name }}").status(),
            Invalid("line 3: 'user' is undefined"));
  EXPECT_EQ(Render("{% if false %}\n{% elif 'a' + 1 %}{% endif %}").status(),
            Invalid("line 2: cannot calculate str + int"));
}

TEST(Template, IntegersNeverWrap) {
  for (const std::string expression :
       {"low - 1", "-low", "low // -1", "low * 2", "2 ** 63", "1e30 | int"}) {
    EXPECT_THAT(Render("{{ " + expression + " }}", {{"low", INT64_MIN}}), FailsWith("64 bits"));
  }
}

TEST(Template, TextMayReachItsLimitButNotPassIt) {
  EXPECT_EQ(Render("{{ 'a' * 65536 }}").value_or(""), std::string(65536, 'a'));
  ExpectLimit("{{ 'a' * 65536 }}b", "over 65536 bytes");
  ExpectLimit(Iterated("'a'", "n.v + n.v", 99), "over 65536 bytes");
  ExpectLimit("{{ [1] | tojson(indent=2 ** 62) }}", "over 65536 bytes");
}

TEST(Template, WorkWithoutOutputIsBounded) {
  ExpectLimit("{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
              "steps");
  ExpectLimit("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}", "steps");
  ExpectLimit(Iterated("([], [])", "([n.v[0]] * 2, [n.v[1]] * 2)", 50, "{{ n.v[0] == n.v[1] }}"),
              "steps");
  ExpectLimit(Iterated("'a' * 60000", "n.v if 'b' not in n.v", 9999), "steps");
}

TEST(Template, OnlyLiveMemoryCounts) {
  ExpectLimit(Iterated("[]", "n.v + [i ~ 'abcdefgh' * 8 * 500]", 9999), "bytes of memory");
  EXPECT_THAT(Render(Iterated("[]", "[i ~ 'a' * 50]", 5000)), IsOk());
}

TEST(Template, GrowingAStringTakesLinearWork) {
  EXPECT_EQ(Render(Iterated("''", "n.v + 'abcdef'", 10000, "{{ n.v | length }}")).value_or(""),
            "60000");
}

TEST(Template, ALoopsConditionMayGrowTheStringThatAsksForIt) {
  EXPECT_EQ(Render("{% set path = 'next' ~ 'item.a' %}"
                   "{% for x in [{'a': 1}, {'a': 2}] if x.a == 1 or path + 'b' * 999 %}"
                   "{{ [loop] | map(attribute=path) | first }}{% break %}{% endfor %}")
                .value_or(""),
            "2");
}

TEST(Template, ANamespaceCannotComeToHoldItself) {
  for (const std::string step : {"n", "[n]", "{'a': (n,)}", "[n].index", "loop", "namespace()"}) {
    EXPECT_THAT(Render(Iterated("0", step, 1)), FailsWith("cannot hold a namespace or a loop"));
  }
}

TEST(Template, AMacroCannotOutliveItsBlock) {
  EXPECT_THAT(Render("{% set n = namespace() %}{% with %}{% macro m() %}{% endmacro %}"
                     "{% set n.m = m %}{% endwith %}{{ n.m() }}"),
              FailsWith("'m' is called after the block that defined it"));
}

TEST(Template, DeepSyntaxIsRefusedWithinThePromisedStack) {
  RunOnPromisedStack([] {
    for (const std::string_view level : {"(", "[", "{1:", "f(", "x[", "not ", "-", "1 if 1 else ",
                                         "1 or 1 and 1 < 1 + 1 ~ 1 * 1 ** x is eq x[1:"}) {
      EXPECT_THAT(Template::Parse("{{ " + Repeat(level, 2000) + Repeat(")", 2000) + " }}"),
                  FailsWith("nests more than"))
          << level;
    }
    for (const std::string_view level : {"{% if 1 %}", "{% for a in b %}", "{% set a %}"}) {
      EXPECT_THAT(Template::Parse(Repeat(level, 2000)), FailsWith("nests more than"));
    }
    for (const std::string_view link : {"+1", ".a", "|trim", "()", " if 1"}) {
      EXPECT_THAT(Template::Parse("{{ x" + Repeat(link, 2000) + " }}"), FailsWith("chains over"));
    }
  });
}

TEST(Template, RecursionIsRefusedWithinThePromisedStack) {
  RunOnPromisedStack([] {
    for (const std::string body :
         {"{{ f() }}", "{% for x in [1] if f() %}{% endfor %}", "{% set x %}{{ f() }}{% endset %}",
          "{{ n.v | tojson and f() }}", "{% call f() %}{% endcall %}"}) {
      ExpectLimit(
          Iterated("1", "{'a': n.v}", 60) + "{% macro f() %}" + body + "{% endmacro %}{{ f() }}",
          "nests more than");
    }
    ExpectLimit("{% macro f(a=f()) %}{% endmacro %}{{ f() }}", "nests more than");
    ExpectLimit(Iterated("[]", "[n.v]", 9999), "nested more than 64 deep");
  });
}

TEST(Template, DeepVariablesAreRefusedWithinThePromisedStack) {
  const auto nested = [](int depth) { return Repeat("[", depth) + Repeat("]", depth); };
  RunOnPromisedStack([&] {
    const auto render = [&](int depth) {
      Value list = List();
      for (int i = 1; i < depth; ++i) list = List(1, list);
      return Render("{{ x }}", {{"x", list}});
    };
    EXPECT_EQ(render(kMaxValueDepth).value_or(""), nested(kMaxValueDepth));
    EXPECT_THAT(render(kMaxValueDepth + 1), FailsWith("'x' is nested more than 64 deep"));
    EXPECT_THAT(render(20'000), FailsWith("'x' is nested more than 64 deep"));

    Value built;
    for (int i = 0; i < 20'000; ++i) built = Dict{{"a", built}};
    EXPECT_THAT(Render("", {{"x", built}}), FailsWith("'x' is nested more than 64 deep"));
  });
}

}  // namespace
}  // namespace cistern::jinja
