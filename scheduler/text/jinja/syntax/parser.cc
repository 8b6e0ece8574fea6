#include "scheduler/text/jinja/syntax/parser.h"

#include <initializer_list>

#include "scheduler/text/jinja/syntax/expression_parser.h"
#include "scheduler/text/jinja/text.h"

namespace cistern::jinja {
namespace {

using InlineIf = ExpressionParser::InlineIf;

// Each method for a tag starts after the tag's name, and stops before its last "%}".
class Parser {
 public:
  explicit Parser(TokenStream& tokens) : tokens_(tokens), expressions_(tokens) {}

  Body ParseAll() {
    Body body;
    while (!tokens_.At(Token::Type::kEnd)) ParseStatement(body.emplace_back());
    return body;
  }

 private:
  void ParseStatement(Statement& statement) {
    statement.line = tokens_.Peek().line;
    if (tokens_.At(Token::Type::kText)) {
      statement.node = Print{MakeExpr(Expr::Type::kConstant, Authored(tokens_.Take().text))};
    } else if (tokens_.Accept("{{")) {
      statement.node = Print{expressions_.Tuple()};
      tokens_.Expect("}}");
    } else {
      tokens_.Expect("{%");
      ParseTag(statement);
      tokens_.Expect("%}");
    }
  }

  void ParseTag(Statement& statement) {
    auto& node = statement.node;
    const std::string& tag = tokens_.ExpectName();
    if (tag == "if") {
      ParseIf(node.emplace<If>());
    } else if (tag == "for") {
      ParseFor(node.emplace<For>());
    } else if (tag == "set") {
      ParseSet(statement);
    } else if (tag == "filter") {
      ParseCapture(node.emplace<Capture>(), "endfilter");
    } else if (tag == "with") {
      ParseWith(node.emplace<With>());
    } else if (tag == "generation") {  // Marks text for training. Here it is only a scope.
      node.emplace<With>().body = ParseDetachedBody("endgeneration");
    } else if (tag == "macro") {
      ParseMacro(node.emplace<Macro>());
    } else if (tag == "call") {
      ParseCallBlock(node.emplace<CallBlock>());
    } else if (tag == "break" || tag == "continue") {
      if (!in_loop_) Fail("'{}' is not directly inside a loop", tag);
      node = tag == "break" ? Flow::kBreak : Flow::kContinue;
    } else {
      const bool is_closing = tag.starts_with("end") || tag == "else" || tag == "elif";
      Fail("{} tag '{}'", is_closing ? "unexpected" : "unsupported", Excerpt(tag));
    }
  }

  // Parses from the end of the opening tag up to the name of one of `closers`.
  Body ParseBody(std::initializer_list<std::string_view> closers) {
    const Nesting nesting = tokens_.Nest();
    tokens_.Accept(":");
    tokens_.Expect("%}");
    Body body;
    while (!tokens_.At(Token::Type::kEnd)) {
      for (const std::string_view closer : closers) {
        if (tokens_.At(closer, 1) && tokens_.Accept("{%")) return body;
      }
      ParseStatement(body.emplace_back());
    }
    tokens_.FailExpecting(fmt::format("'{}'", *std::rbegin(closers)));
  }

  // Parses a body that `break` and `continue` cannot leave, and the name of its closing tag.
  Body ParseDetachedBody(std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Body body = ParseBody({closer});
    in_loop_ = was_in_loop;
    tokens_.Take();
    return body;
  }

  void ParseIf(If& node) {
    do {
      If::Branch& branch = node.branches.emplace_back();
      branch.line = tokens_.Peek().line;
      branch.condition = expressions_.Tuple(InlineIf::kNotAllowed);
      branch.body = ParseBody({"elif", "else", "endif"});
    } while (tokens_.Accept("elif"));
    if (tokens_.Accept("else")) node.branches.push_back({.body = ParseBody({"endif"})});
    tokens_.Take();
  }

  void ParseFor(For& node) {
    node.target = expressions_.Target();
    tokens_.Expect("in");
    node.items = expressions_.Tuple(InlineIf::kNotAllowed);
    if (tokens_.Accept("if")) node.condition = expressions_.Expression();
    if (tokens_.Accept("recursive")) Fail("unsupported syntax: a 'recursive' loop");
    const bool was_in_loop = std::exchange(in_loop_, true);
    node.body = ParseBody({"else", "endfor"});
    in_loop_ = was_in_loop;
    if (tokens_.Accept("else")) node.otherwise = ParseBody({"endfor"});
    tokens_.Take();
  }

  void ParseSet(Statement& statement) {
    ExprPtr target = expressions_.SetTarget();
    if (tokens_.Accept("=")) {
      statement.node = Set{std::move(target), expressions_.Tuple()};
      return;
    }
    auto& capture = statement.node.emplace<Capture>();
    capture.target = std::move(target);
    ParseCapture(capture, "endset");
  }

  void ParseCapture(Capture& node, std::string_view closer) {
    node.variable = "captured text";  // No template can spell this name.
    node.result = MakeExpr(Expr::Type::kName, node.variable);
    if (node.target == nullptr) node.result = expressions_.Filter(std::move(node.result));
    while (tokens_.Accept("|")) node.result = expressions_.Filter(std::move(node.result));
    node.body = ParseDetachedBody(closer);
  }

  void ParseWith(With& node) {
    while (!tokens_.At("%}")) {
      if (!node.assignments.empty()) tokens_.Expect(",");
      Set& assignment = node.assignments.emplace_back();
      assignment.target = expressions_.Target();
      tokens_.Expect("=");
      assignment.value = expressions_.Expression();
    }
    node.body = ParseBody({"endwith"});
    tokens_.Take();
  }

  void ParseMacro(Macro& node) {
    node.name = tokens_.ExpectName();
    ParseParameters(node);
    node.body = ParseDetachedBody("endmacro");
  }

  void ParseCallBlock(CallBlock& node) {
    node.caller.name = "caller";
    if (tokens_.At("(")) ParseParameters(node.caller);
    node.call = expressions_.Expression();
    if (node.call->type != Expr::Type::kCall) Fail("'call' must be followed by a call");
    node.caller.body = ParseDetachedBody("endcall");
  }

  void ParseParameters(Macro& macro) {
    tokens_.Expect("(");
    while (!tokens_.Accept(")")) {
      if (!macro.parameters.empty()) tokens_.Expect(",");
      Macro::Parameter& parameter = macro.parameters.emplace_back();
      parameter.name = tokens_.ExpectName();
      if (tokens_.Accept("=")) parameter.fallback = expressions_.Expression();
    }
  }

  TokenStream& tokens_;
  ExpressionParser expressions_;
  bool in_loop_ = false;
};

}  // namespace

Body ParseStatements(std::vector<Token> tokens, int& line) {
  TokenStream stream(std::move(tokens), line);
  return Parser(stream).ParseAll();
}

}  // namespace cistern::jinja
