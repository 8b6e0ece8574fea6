#include "grammar/pieces/text/regex_parser.h"

#include <absl/strings/ascii.h>
#include <utf8proc.h>

#include "grammar/pieces/text/scanner.h"

namespace cistern::pieces {
namespace {

using Kind = RegexNode::Kind;

constexpr int kStepsPerNode = 40;

// A class as an engine reads it that knows only ASCII, and as one does that knows Unicode.
struct Readings {
  CharSet ascii;
  CharSet unicode;

  Readings operator~() const { return {~ascii, ~unicode}; }
};

Readings Exactly(char32_t first, char32_t last) { return {{{first, last}}, {{first, last}}}; }

Readings Digits() {
  static const CharSet kUnicodeDigits = [] {
    constexpr char32_t kEndOfDigits = 0x20000;
    std::vector<CharSet::Range> digits;
    // Digits come in runs of ten, so a tenth of the code points is enough to look at.
    for (char32_t probe = 0; probe < kEndOfDigits; probe += 10) {
      if (utf8proc_category(probe) != UTF8PROC_CATEGORY_ND) continue;
      for (char32_t near = probe - 9; near <= probe + 9; ++near) {
        if (utf8proc_category(near) == UTF8PROC_CATEGORY_ND) digits.push_back({near, near});
      }
    }
    return CharSet(std::move(digits));
  }();
  return {{{'0', '9'}}, kUnicodeDigits};
}

Readings Spaces() {
  const CharSet ascii = {{'\t', '\r'}, {' ', ' '}};
  return {ascii, ascii | CharSet{{0x1C, 0x1F}, {0x85, 0x85}, {0x2000, 0x200A}} |
                     CharSet::Of(U"\u00A0\u1680\u2028\u2029\u202F\u205F\u3000\uFEFF")};
}

// Beyond ASCII, anything but a space is taken to be a letter to some engine.
Readings WordCharacters() {
  const CharSet ascii = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return {ascii, ascii | (CharSet{{0x80, kLastCharacter}} - Spaces().unicode)};
}

RegexNode CharacterNode(const Readings& readings) {
  return {.kind = Kind::kCharacter,
          .narrow = readings.ascii & readings.unicode,
          .wide = readings.ascii | readings.unicode};
}

RegexNode Wrap(Kind kind, RegexNode child) {
  RegexNode node{.kind = kind};
  node.children.push_back(std::move(child));
  return node;
}

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Effort& effort) : in_(pattern), effort_(effort) {}

  absl::StatusOr<RegexNode> Parse() {
    ASSIGN_OR_RETURN(RegexNode root, Choice(0));
    if (!in_.done()) return Error("a ) closes no group");
    return root;
  }

 private:
  absl::Status Error(std::string_view problem) const {
    return Invalid("{}, near character {}", problem, CountCharacters(in_.consumed()));
  }

  absl::Status Unsupported(std::string_view construct) const {
    return Error(fmt::format("{} is not supported", construct));
  }

  absl::StatusOr<RegexNode> Choice(int depth) {
    if (depth > Scanner::kMaxGroupDepth) {
      return Error(fmt::format("groups are nested more than {} deep", Scanner::kMaxGroupDepth));
    }
    RegexNode choice = Wrap(Kind::kChoice, {});
    while (!in_.done() && !in_.Sees(")")) {
      if (!effort_.Spend(kStepsPerNode)) return Error("it is too long");
      if (in_.Take("|")) {
        choice.children.emplace_back();
      } else {
        ASSIGN_OR_RETURN(RegexNode term, Term(depth));
        effort_.Spend(term.narrow.ranges().size() + term.wide.ranges().size());
        choice.children.back().children.push_back(std::move(term));
      }
    }
    return choice;
  }

  absl::StatusOr<RegexNode> Term(int depth) {
    if (in_.Take("^") || in_.Take("\\A")) return RegexNode{.kind = Kind::kStart};
    if (in_.Take("$") || in_.Take("\\Z") || in_.Take("\\z")) return RegexNode{.kind = Kind::kEnd};
    ASSIGN_OR_RETURN(RegexNode atom, Atom(depth));
    const std::optional<Counts> counts = in_.TakeQuantifier();
    if (!counts) return atom;
    if (counts->empty()) return Error("a repetition's bounds are out of order or too large");
    if (in_.Sees("+")) return Unsupported("a possessive quantifier");
    in_.Take("?");  // A lazy quantifier matches the same texts.
    RegexNode repeat = Wrap(Kind::kRepeat, std::move(atom));
    repeat.counts = *counts;
    return repeat;
  }

  absl::StatusOr<RegexNode> Atom(int depth) {
    if (in_.Take("(")) return Group(depth + 1);
    if (in_.Take("[")) return Class();
    if (in_.Take(".")) {
      return CharacterNode({~CharSet::Of(U"\n"), ~CharSet::Of(U"\n\r\u2028\u2029")});
    }
    if (in_.TakeQuantifier()) return Error("a quantifier has nothing to repeat");
    if (in_.Sees("{,")) return Unsupported("{,n}, which engines read differently,");
    ASSIGN_OR_RETURN(const Readings readings, Member());
    return CharacterNode(readings);
  }

  absl::StatusOr<RegexNode> Group(int depth) {
    if (in_.Sees("?<=") || in_.Sees("?<!")) return Unsupported("lookbehind");
    if (in_.Sees("?P=")) return Unsupported("a backreference");
    if (in_.Sees("?>")) return Unsupported("an atomic group");
    Kind kind = Kind::kSequence;
    if (in_.Take("?=")) {
      kind = Kind::kLookahead;
    } else if (in_.Take("?!")) {
      kind = Kind::kNegativeLookahead;
    } else if (in_.Take("?<") || in_.Take("?P<")) {
      in_.TakeWhile([](char each) { return absl::ascii_isalnum(each) || each == '_'; });
      if (!in_.Take(">")) return Error("a group's name is not closed");
    } else if (!in_.Take("?:") && in_.Sees("?")) {
      return Unsupported("an inline flag, comment or condition");
    }
    ASSIGN_OR_RETURN(RegexNode body, Choice(depth));
    if (!in_.Take(")")) return Error("a group is not closed");
    return Wrap(kind, std::move(body));
  }

  absl::StatusOr<RegexNode> Class() {
    const bool negated = in_.Take("^");
    if (in_.Sees("]")) return Unsupported("a class that starts with ]");
    std::vector<CharSet::Range> ascii;
    std::vector<CharSet::Range> unicode;
    while (!in_.Take("]")) {
      if (in_.done()) return Error("a class is not closed");
      if (in_.Sees("[:") &&
          absl::ascii_islower(in_.rest().substr(2).empty() ? ' ' : in_.rest()[2])) {
        return Unsupported("a POSIX class");
      }
      ASSIGN_OR_RETURN(const Readings member, MemberOrRange());
      if (!effort_.Spend(kStepsPerNode + member.unicode.ranges().size()))
        return Error("it is too long");
      std::ranges::copy(member.ascii.ranges(), std::back_inserter(ascii));
      std::ranges::copy(member.unicode.ranges(), std::back_inserter(unicode));
    }
    const Readings members = {CharSet(std::move(ascii)), CharSet(std::move(unicode))};
    return CharacterNode(negated ? ~members : members);
  }

  // Beside an escape such as \w, a dash stands for itself.
  absl::StatusOr<Readings> MemberOrRange() {
    ASSIGN_OR_RETURN(Readings low, Member());
    if (in_.Sees("-]") || in_.rest() == "-" || !in_.Take("-")) return low;
    ASSIGN_OR_RETURN(const Readings high, Member());
    if (low.ascii.size() != 1 || high.ascii.size() != 1) {
      const CharSet dash = CharSet::Of(U"-");
      return Readings{low.ascii | dash | high.ascii, low.unicode | dash | high.unicode};
    }
    const char32_t first = low.ascii.ranges()[0].first;
    const char32_t last = high.ascii.ranges()[0].first;
    if (first > last) return Error("a range is out of order");
    return Exactly(first, last);
  }

  // A character or an escape, which mean the same inside a class and outside.
  absl::StatusOr<Readings> Member() {
    if (in_.Take("\\")) {
      if (in_.done()) return Error("it ends in a backslash");
      if (in_.Take("d")) return Digits();
      if (in_.Take("D")) return ~Digits();
      if (in_.Take("s")) return Spaces();
      if (in_.Take("S")) return ~Spaces();
      if (in_.Take("w")) return WordCharacters();
      if (in_.Take("W")) return ~WordCharacters();
      if (const auto escaped = in_.TakeCharacterEscape()) return Exactly(*escaped, *escaped);
      if (absl::ascii_isalnum(in_.rest()[0])) return UnsupportedEscape(in_.rest()[0]);
    }
    const char32_t character = in_.TakeCharacter();
    return Exactly(character, character);
  }

  absl::Status UnsupportedEscape(char letter) const {
    if (letter == 'k' || (letter >= '1' && letter <= '9')) return Unsupported("a backreference");
    if (letter == 'b' || letter == 'B') return Unsupported("a word boundary (\\b, \\B)");
    if (letter == 'p' || letter == 'P') return Unsupported("a Unicode property (\\p)");
    return Unsupported(fmt::format("the escape \\{}", letter));
  }

  Scanner in_;
  Effort& effort_;
};

}  // namespace

absl::StatusOr<RegexNode> ParseRegex(std::string_view pattern, Effort& effort) {
  return RegexParser(pattern, effort).Parse();
}

}  // namespace cistern::pieces
