#include "grammar/pieces/schema/notation.h"

#include <map>
#include <nlohmann/json.hpp>

#include "grammar/pieces/text/regex.h"

namespace cistern::pieces {
namespace {

// Of spaces or tabs after a line feed. White space is bounded so that a reply cannot idle.
constexpr int kMaxIndent = 40;

bool IsCounted(const Texts& texts) { return texts.length.bounded() || texts.length.min > 1; }

// XGrammar passes over the vocabulary once for each rule that takes many characters, so equal
// strings share their rules.
class TextCache {
 public:
  TextCache(RuleSet& rules, Effort& effort) : rules_(rules), effort_(effort) {}

  Symbol Rule(const Texts& texts, Spelling spelling) {
    const auto [entry, is_new] = rule_of_.try_emplace({spelling.end, texts});
    if (is_new) entry->second = TextRule(texts, spelling, rules_, effort_);
    return entry->second;
  }

 private:
  RuleSet& rules_;
  Effort& effort_;
  std::map<std::pair<std::string_view, Texts>, Symbol> rule_of_;  // Each spelling has its own end.
};

class JsonNotation : public Notation {
 public:
  JsonNotation(RuleSet& rules, Effort& effort)
      : rules_(rules),
        effort_(effort),
        space_(rules.Add(
            {{},
             {Literal(" ")},
             {Literal("\n"), rules.Characters(CharSet::Of(U" \t"), {.max = kMaxIndent})}})),
        colon_(rules.Add({{Literal(":")}, {Literal(": ")}})) {}

  Punctuation PunctuationOf(Types container) override {
    const Symbol close = Literal(container == kObject ? "}" : "]");
    return {.open = {Literal(container == kObject ? "{" : "["), space_},
            .between = {Literal(","), space_},
            .close = {space_, close},
            .close_empty = {close}};
  }

  Sequence Name(const std::string& name) override { return {Literal(Json(name).dump()), colon_}; }
  Sequence Name(const Texts& names) override {
    return {Literal("\""), texts_.Rule(names, kJsonString), colon_};
  }
  Sequence String(const Texts& texts, Types /*rivals*/) override {
    return {Literal("\""), texts_.Rule(texts, kJsonString)};
  }

  Sequence String(std::vector<std::string> choices, Types /*rivals*/) override {
    for (std::string& text : choices) text = Json(text).dump();
    return {rules_.OneOf(std::move(choices))};
  }

 protected:
  RuleSet& rules_;
  Effort& effort_;
  TextCache texts_{rules_, effort_};

 private:
  Symbol space_;
  Symbol colon_;
};

// The value of one of Qwen's parameters: a string is raw text, and anything else is JSON.
class XmlValueNotation : public JsonNotation {
 public:
  XmlValueNotation(RuleSet& rules, Effort& effort)
      : JsonNotation(rules, effort), json_(rules, effort) {}

  Notation& inner() override { return json_; }

  Sequence String(const Texts& texts, Types rivals) override {
    // Counting characters is fast only where one class follows another, so a limit rules out <.
    const Texts raw = {
        texts.automaton.Without(Misread(rivals, IsCounted(texts) ? "<" : "</parameter>"), effort_),
        texts.length};
    return {texts_.Rule(raw, {.end = kEnd})};
  }

  Sequence String(std::vector<std::string> choices, Types rivals) override {
    const Automaton& misread = Misread(rivals, "</parameter>");
    std::erase_if(choices, [&](const std::string& text) { return misread.Accepts(text); });
    return {rules_.OneOf(std::move(choices)), Literal(kEnd)};
  }

  // Most of Qwen's templates print these as Python does.
  std::vector<std::string> Word(const std::string& json) override {
    return {json, json == "null" ? "None" : json == "true" ? "True" : "False"};
  }

  Sequence AfterValue() override { return {Literal(kEnd)}; }

 private:
  static constexpr std::string_view kEnd = "\n</parameter>\n";

  // The raw texts that hold `forbidden`, or that could be read as a value of a rival type.
  const Automaton& Misread(Types rivals, std::string_view forbidden) {
    constexpr std::pair<Types, std::string_view> kLookalikes[] = {
        {kAllTypes, R"([ \t\r\n][\s\S]*)"},
        {kObject, R"(\{[\s\S]*)"},
        {kArray, R"(\[[\s\S]*)"},
        {kNumber, R"(-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*)"},
        {kBoolean, R"(([Tt]rue|[Ff]alse)\s*)"},
        {kNull, R"((null|None)\s*)"}};
    std::string regex = fmt::format(R"([\s\S]*{}[\s\S]*)", forbidden);
    for (const auto& [type, lookalike] : kLookalikes) {
      if ((type & rivals) != 0) regex += fmt::format("|{}", lookalike);
    }
    const auto [entry, is_new] = misread_.try_emplace(regex);
    if (is_new) entry->second = KnownRegex(regex, effort_);
    return entry->second;
  }

  JsonNotation json_;
  std::map<std::string, Automaton> misread_;
};

// The arguments of a call in Qwen's XML, which are the members of one object.
class XmlNotation : public JsonNotation {
 public:
  XmlNotation(RuleSet& rules, Effort& effort)
      : JsonNotation(rules, effort), values_(rules, effort) {}

  Types types() const override { return kObject; }
  Punctuation PunctuationOf(Types /*container*/) override { return {}; }
  Notation& inner() override { return values_; }

  Sequence Name(const std::string& name) override {
    if (name.find_first_of(">\n") != std::string::npos) return {rules_.Nothing()};
    return {Literal(fmt::format("<parameter={}>\n", name))};
  }

  Sequence Name(const Texts& names) override {
    const Texts plain = {names.automaton.Intersect(KnownRegex(R"([^<>\s]+)", effort_), effort_),
                         names.length};
    return {Literal("<parameter="), texts_.Rule(plain, {.end = ">\n"})};
  }

 private:
  XmlValueNotation values_;
};

// JSON with no white space, with bare names, and with raw strings between two markers.
class GemmaNotation : public Notation {
 public:
  GemmaNotation(std::string quote, RuleSet& rules, Effort& effort)
      : quote_{std::move(quote)},
        rules_(rules),
        effort_(effort),
        unquoted_(KnownRegex(R"((?![\s\S]*(<\|"\|>|<escape>))[\s\S]*)", effort)),
        bare_names_(KnownRegex(R"([^:{}\[\],"'<\s\x00-\x1f][^:"\\\x00-\x1f]*)", effort)) {}

  Punctuation PunctuationOf(Types container) override {
    const Symbol close = Literal(container == kObject ? "}" : "]");
    return {{Literal(container == kObject ? "{" : "[")}, {Literal(",")}, {close}, {close}};
  }

  Sequence Name(const std::string& name) override {
    return {bare_names_.Accepts(name) ? Literal(name + ":") : rules_.Nothing()};
  }

  // With no closing quote to end it, a name that the model chooses is kept to a word.
  Sequence Name(const Texts& names) override {
    const Automaton words = KnownRegex(R"([\w$@.-]+)", effort_);
    return {texts_.Rule({names.automaton.Intersect(words, effort_), names.length}, {.end = ":"})};
  }

  Sequence String(const Texts& texts, Types /*rivals*/) override {
    // A limit needs a rule for each state at each position, so it rules out < instead.
    const Automaton allowed =
        IsCounted(texts) ? Automaton::AnyTextOf(~CharSet::Of(U"<")) : unquoted_;
    return {quote_, texts_.Rule({texts.automaton.Intersect(allowed, effort_), texts.length}, {}),
            quote_};
  }

  Sequence String(std::vector<std::string> choices, Types /*rivals*/) override {
    std::erase_if(choices, [&](const std::string& text) { return !unquoted_.Accepts(text); });
    return {quote_, rules_.OneOf(std::move(choices)), quote_};
  }

  std::vector<std::string> Word(const std::string& json) override {
    if (json == "null") return {json, "None"};
    return {json};
  }

 private:
  Symbol quote_;
  RuleSet& rules_;
  Effort& effort_;
  TextCache texts_{rules_, effort_};
  Automaton unquoted_;
  Automaton bare_names_;
};

}  // namespace

std::unique_ptr<Notation> MakeNotation(const GrammarPiece& piece, RuleSet& rules, Effort& effort) {
  switch (piece.style) {
    case GrammarPiece::Style::kJson:
      return std::make_unique<JsonNotation>(rules, effort);
    case GrammarPiece::Style::kQwenXml:
      return std::make_unique<XmlNotation>(rules, effort);
    case GrammarPiece::Style::kGemma:
      return std::make_unique<GemmaNotation>(piece.quote, rules, effort);
  }
  return nullptr;
}

}  // namespace cistern::pieces
