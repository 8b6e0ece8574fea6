// The entry point of this folder. Template::Parse turns source text into a tree (syntax/), and
// Template::Render runs that tree with an Evaluator. builtins/ has the filters, tests, methods and
// functions that a template can call by name. The other files here are Python's values and the
// operations on them.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "scheduler/text/jinja/render_limits.h"
#include "scheduler/text/jinja/value.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern::jinja {

struct Statement;

// A Jinja template, in the environment that transformers gives to chat templates. Immutable and
// thread-safe.
class Template {
 public:
  struct Output {
    std::string text;
    std::vector<ByteRange> foreign;  // The ranges that are not authored. See text.h.
  };

  // The names of the variables that a template reads, and its string literals and plain text.
  struct Words {
    std::set<std::string> variables;
    std::set<std::string> literals;
  };

  // An error is INVALID_ARGUMENT, and names the line and what is wrong or unsupported there. As in
  // Jinja, an unknown filter or test behind a condition fails only a render that reaches it.
  // The statements of `prelude` run before those of `source`.
  static absl::StatusOr<std::unique_ptr<Template>> Parse(std::string_view source,
                                                         std::string_view prelude = "");

  Template(const Template&) = delete;
  Template& operator=(const Template&) = delete;
  ~Template();

  // OUT_OF_RANGE at a limit. INVALID_ARGUMENT if the template raises or cannot be evaluated, or if
  // a variable is too deep or holds invalid UTF-8. If two variables have one name, the first is
  // used.
  absl::StatusOr<Output> Render(const Dict& variables, const Limits& limits) const;

  void AddWordsTo(Words& words) const;

 private:
  explicit Template(std::vector<Statement> body);

  std::vector<Statement> body_;
};

}  // namespace cistern::jinja
