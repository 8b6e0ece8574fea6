#include "scheduler/text/reply/reply_grammar.h"

#include <algorithm>
#include <utility>

#include "common/field_error.h"
#include "scheduler/json/reader.h"
#include "scheduler/text/reply/reply_format.h"
#include "scheduler/text/reply/structure.h"
#include "scheduler/text/tokenizer/added_tokens.h"

namespace cistern {
namespace {

using structure::AnyText;
using structure::Format;
using structure::OneOf;
using structure::Optional;
using structure::Sequence;
using structure::Text;

// Between calls. It is short, so that a reply cannot idle there.
Format Gap() { return structure::Regex("[ \\n]{0,2}"); }

// Arguments are an object, though a schema such as {} does not say so.
absl::Status RequireObject(Tool& tool) {
  const absl::StatusOr<JsonValue> schema = JsonValue::Parse(tool.parameters, jinja::kMaxValueDepth);
  if (!schema.ok() || !schema->is(JsonValue::Type::kObject)) return absl::OkStatus();
  for (auto member = schema->begin(); member != JsonValue::end(); ++member) {
    if (member.key().AsString() != "type") continue;
    const JsonValue type = *member;
    if (type.is(JsonValue::Type::kString) && type.AsString() == "object") return absl::OkStatus();
    return FieldError(tool.field, "must have the type \"object\"");
  }
  const bool is_empty = schema->begin() == JsonValue::end();
  tool.parameters.insert(tool.parameters.rfind('}'),
                         is_empty ? R"("type":"object")" : R"(,"type":"object")");
  return absl::OkStatus();
}

class GrammarWriter {
 public:
  GrammarWriter(const ReplyRules& rules, ReplyWishes& wishes)
      : rules_(rules), wishes_(wishes), tool_use_(wishes.tool_use) {}

  absl::StatusOr<Grammar> Write() && {
    ASSIGN_OR_RETURN(Format body, Body());
    grammar_.structure = WithReasoning(std::move(body));
    grammar_.structure.shrink_to_fit();
    grammar_.pieces.shrink_to_fit();
    return std::move(grammar_);
  }

 private:
  Format WithReasoning(Format body) const {
    if (rules_.thinking == Thinking::kOver) return body;
    const ReasoningSyntax& syntax = *rules_.reasoning;
    // When the budget forces the marker, the model must not spell it out of smaller tokens.
    const std::optional<TokenId> close = tokenizer().FindToken(syntax.close);
    const bool has_fixed_gap = rules_.is_constrained || (!tool_use_.tools.empty() && IsBare());
    Format reasoning = Sequence({AnyText({&syntax.close, 1}, wishes_.thinking_token_budget),
                                 close ? structure::Token(*close) : Text(syntax.close),
                                 has_fixed_gap ? Markup(syntax.gap) : Format()});
    if (rules_.thinking == Thinking::kPossible) {
      reasoning = Optional(Sequence({Markup(syntax.open), reasoning}));
    }
    return Sequence({std::move(reasoning), std::move(body)});
  }

  // All that follows the reasoning.
  absl::StatusOr<Format> Body() {
    if (rules_.calls == nullptr) return Answer();
    ASSIGN_OR_RETURN(Format calls, Calls());
    if (tool_use_.choice != ToolChoice::kAuto) return Sequence({Gap(), std::move(calls)});
    if (rules_.is_constrained || IsBare()) return OneOf({Answer(), std::move(calls)});
    return Sequence({Answer(), Optional(calls)});
  }

  Format Answer() {
    if (wishes_.constraint) return ConstrainedAnswer(*wishes_.constraint);

    // Free text must not have a marker, or what follows that would escape its own rules.
    std::vector<std::string_view> markers;
    if (rules_.thinking == Thinking::kPossible) markers.push_back(rules_.reasoning->open);
    if (tool_use_.tools.empty() || call_syntax() == nullptr) return AnyText(markers);
    markers.push_back(call_syntax()->open);
    if (!IsBare()) return AnyText(markers);
    std::vector<TokenId> first_tokens = wishes_.format->bare_call_tokens();
    if (rules_.thinking == Thinking::kPossible) {
      if (const auto open = tokenizer().FindToken(rules_.reasoning->open)) {
        first_tokens.push_back(*open);
      }
    }
    return Optional(Sequence({structure::AnyTokenBut(first_tokens), AnyText(markers)}));
  }

  Format ConstrainedAnswer(Constraint& constraint) {
    GrammarPiece piece{.field = constraint.field, .text = std::move(constraint.text)};
    switch (constraint.kind) {
      case Constraint::Kind::kJsonObject:
        piece.text = R"({"type":"object","additionalProperties":true})";
        break;
      case Constraint::Kind::kJsonSchema:
        break;
      case Constraint::Kind::kRegex:
        piece.kind = GrammarPiece::Kind::kRegex;
        break;
      case Constraint::Kind::kEbnf:
        piece.kind = GrammarPiece::Kind::kEbnf;
        break;
      case Constraint::Kind::kChoice:
        for (std::string& choice : constraint.choices) choice = Text(choice);
        return OneOf(constraint.choices);
    }
    return AddPiece(std::move(piece));
  }

  absl::StatusOr<Format> Calls() {
    const CallSyntax& syntax = *rules_.calls;
    std::vector<Format> choices;
    choices.reserve(tool_use_.tools.size());
    const Format middle = OneSpellingOf(syntax.middle);
    for (Tool& tool : tool_use_.tools) {
      ASSIGN_OR_RETURN(Format arguments, Arguments(tool));
      choices.push_back(Sequence({Text(tool.name), middle, std::move(arguments)}));
    }
    const Format call = OneOf(choices);

    const bool is_one = !tool_use_.parallel || tool_use_.choice == ToolChoice::kNamed || IsBare();
    const bool is_list = !syntax.next[0].empty();
    const Format more = is_list && !is_one
                            ? structure::ZeroOrMore(Sequence({OneSpellingOf(syntax.next), call}))
                            : "";
    const Format open = IsBare() ? Optional(Markup(syntax.open)) : Markup(syntax.open);
    Format calls = Sequence(
        {open, OneSpellingOf(syntax.head), call, more, OneSpellingOf(syntax.close), Gap()});
    return is_one || is_list ? calls : structure::OneOrMore(calls);
  }

  absl::StatusOr<Format> Arguments(Tool& tool) {
    const ArgumentStyle style = rules_.calls->style;
    const bool is_xml = style == ArgumentStyle::kXml;
    if (tool.parameters.empty()) return Text(is_xml ? kEndOfXmlArguments : "{}");
    RETURN_IF_ERROR(RequireObject(tool));
    GrammarPiece piece{
        .field = std::move(tool.field), .text = std::move(tool.parameters), .strict = tool.strict};
    if (is_xml) {
      piece.style = GrammarPiece::Style::kQwenXml;
      return Sequence({AddPiece(std::move(piece)), Text(kEndOfXmlArguments)});
    }
    if (style == ArgumentStyle::kGemma) {
      const std::optional<TokenId> token = tokenizer().FindToken(rules_.calls->quote);
      piece.style = GrammarPiece::Style::kGemma;
      piece.quote =
          token ? fmt::format("Token({})", *token) : structure::Quoted(rules_.calls->quote);
    }
    return AddPiece(std::move(piece));
  }

  Format AddPiece(GrammarPiece piece) {
    grammar_.pieces.push_back(std::move(piece));
    return structure::Piece(grammar_.pieces.size() - 1);
  }

  Format OneSpellingOf(const Phrase& phrase) const {
    return phrase[1].empty() ? Markup(phrase[0]) : OneOf({Markup(phrase[0]), Markup(phrase[1])});
  }

  // One spelling. A special token in it is named as a token, since it matches no text.
  Format Markup(std::string_view text) const {
    if (text.empty()) return {};
    if (const size_t begin = text.find('#'); begin != std::string_view::npos) {
      const size_t end = text.rfind('#') + 1;
      return Sequence({Markup(text.substr(0, begin)),
                       structure::Regex(fmt::format("[a-zA-Z0-9]{{{}}}", end - begin)),
                       Markup(text.substr(end))});
    }
    const auto special = tokenizer().special_token_finder().Find(text, 0);
    if (!special) return Text(text);
    return Sequence({Markup(text.substr(0, special->range.begin)),
                     structure::Token(special->token->id),
                     Markup(text.substr(special->range.end))});
  }

  // Unlike the rules, it is also there under tool_choice "none".
  const CallSyntax* call_syntax() const { return wishes_.format->calls(); }

  bool IsBare() const { return call_syntax() != nullptr && call_syntax()->may_be_bare; }
  const Tokenizer& tokenizer() const { return wishes_.format->tokenizer(); }

  const ReplyRules& rules_;
  ReplyWishes& wishes_;
  ToolUse& tool_use_;
  Grammar grammar_;
};

}  // namespace

absl::StatusOr<Grammar> MakeReplyGrammar(const ReplyRules& rules, ReplyWishes& wishes) {
  return GrammarWriter(rules, wishes).Write();
}

}  // namespace cistern
