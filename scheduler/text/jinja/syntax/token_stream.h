#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "scheduler/text/jinja/error.h"
#include "scheduler/text/jinja/syntax/lexer.h"

namespace cistern::jinja {

// A position in the list of tokens, shared by the statement parser and the expression parser.
class TokenStream {
 public:
  // Keeps `line` at the line of the token last taken or refused.
  TokenStream(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }

  // Whether a delimiter, a symbol or a name with this spelling comes next.
  bool At(std::string_view spelling, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return token.text == spelling && token.type != Token::Type::kText &&
           token.type != Token::Type::kString;
  }
  bool At(Token::Type type) const { return Peek().type == type; }

  const Token& Take() {
    const Token& token = Peek();
    ++next_;
    line_ = token.line;
    return token;
  }

  bool Accept(std::string_view spelling) {
    if (!At(spelling)) return false;
    Take();
    return true;
  }

  void Expect(std::string_view spelling) {
    if (!Accept(spelling)) FailExpecting(fmt::format("'{}'", spelling));
  }

  const std::string& ExpectName() {
    if (!At(Token::Type::kName)) FailExpecting("a name");
    return Take().text;
  }

  [[noreturn]] void FailExpecting(std::string_view wanted) {
    const Token& found = Take();
    if (found.type == Token::Type::kEnd) Fail("expected {}, found the end of the template", wanted);
    Fail("expected {}, found '{}'", wanted, Excerpt(found.text));
  }

  // Blocks and brackets count towards one limit, which bounds the parser's use of the stack.
  Nesting Nest() { return {depth_, kMaxNesting, absl::StatusCode::kInvalidArgument}; }

 private:
  static constexpr int kMaxNesting = 64;

  std::vector<Token> tokens_;
  int& line_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace cistern::jinja
