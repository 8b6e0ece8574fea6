#include "scheduler/text/jinja/template.h"

#include <algorithm>
#include <iterator>

#include "common/utf8.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/evaluator.h"
#include "scheduler/text/jinja/syntax/parser.h"
#include "scheduler/text/jinja/syntax/walk.h"

namespace cistern::jinja {
namespace {

absl::Status ToStatus(const Error& error, int line) {
  if (error.raised || error.code == absl::StatusCode::kOutOfRange) {
    return {error.code, error.message};
  }
  return {error.code, fmt::format("line {}: {}", line, error.message)};
}

bool HoldsValidUtf8(const Value& value) {
  if (value.is(Kind::kString)) return IsValidUtf8(value.as_string());
  if (value.is(Kind::kList)) return std::ranges::all_of(value.as_list(), HoldsValidUtf8);
  if (!value.is(Kind::kDict)) return true;
  return std::ranges::all_of(value.as_dict(), [](const auto& entry) {
    return HoldsValidUtf8(entry.first) && HoldsValidUtf8(entry.second);
  });
}

absl::Status Validate(const Dict& variables) {
  for (const auto& [name, value] : variables) {
    if (!name.is(Kind::kString) || !HoldsValidUtf8(name)) {
      return Invalid("a variable's name is not valid UTF-8 text");
    }
    const std::string_view shown = Excerpt(name.as_string());
    if (value.too_deep()) return Invalid("'{}' is nested more than {} deep", shown, kMaxValueDepth);
    if (!HoldsValidUtf8(value)) return Invalid("'{}' holds text that is not valid UTF-8", shown);
  }
  return absl::OkStatus();
}

// Throws Error for the first unknown filter or test that is not behind a condition, and sets `line`
// to its line.
void RefuseUnknownBuiltins(const Body& body, int& line) {
  ForEachExpression(body, [&line](const Expr& expr, Location location) {
    if (location.conditional) return;
    line = location.line;
    if (expr.builtin == UnknownFilter) FilterNamed(expr.value.as_string());
    if (expr.builtin == UnknownTest) TestNamed(expr.value.as_string());
  });
}

// Takes the bytes out of `text`, which nothing else refers to.
Template::Output TakeOutput(Budget& budget, const Value& text) {
  auto& object = ValueAccess::Get<TextObject>(text);
  Template::Output output;
  object.charge.Reserve(budget, output.foreign, object.authored.size() + 1);
  size_t begin = 0;
  for (const Span span : object.authored) {
    if (begin < span.begin) output.foreign.push_back({begin, span.begin});
    begin = span.end;
  }
  if (begin < object.bytes.size()) output.foreign.push_back({begin, object.bytes.size()});
  output.text = std::move(object.bytes);
  return output;
}

}  // namespace

Template::Template(Body body) : body_(std::move(body)) {}
Template::~Template() = default;

absl::StatusOr<std::unique_ptr<Template>> Template::Parse(std::string_view source,
                                                          std::string_view prelude) {
  if (std::ssize(source) > kMaxSourceBytes) {
    return Invalid("the template is over {} bytes", kMaxSourceBytes);
  }
  if (!IsValidUtf8(source)) return Invalid("the template is not valid UTF-8");
  int line = 1;
  try {
    Body body;
    for (const std::string_view part : {prelude, source}) {
      line = 1;
      std::ranges::move(ParseStatements(Tokenize(part, line), line), std::back_inserter(body));
    }
    RefuseUnknownBuiltins(body, line);
    return std::unique_ptr<Template>(new Template(std::move(body)));
  } catch (const Error& error) {
    return ToStatus(error, line);
  }
}

absl::StatusOr<Template::Output> Template::Render(const Dict& variables,
                                                  const Limits& limits) const {
  RETURN_IF_ERROR(Validate(variables));
  Budget budget(limits);
  int line = 1;
  try {
    return TakeOutput(budget, Evaluator(budget, variables, line).Render(body_));
  } catch (const Error& error) {
    return ToStatus(error, line);
  }
}

void Template::AddWordsTo(Words& words) const {
  ForEachExpression(body_, [&words](const Expr& expr, Location /*location*/) {
    if (!expr.value.is(Kind::kString)) return;
    if (expr.type == Expr::Type::kName) words.variables.emplace(expr.value.as_string());
    if (expr.type == Expr::Type::kConstant) words.literals.emplace(expr.value.as_string());
  });
}

}  // namespace cistern::jinja
