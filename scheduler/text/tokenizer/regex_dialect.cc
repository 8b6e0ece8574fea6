#include "scheduler/text/tokenizer/regex_dialect.h"

#include <absl/strings/ascii.h>

#include <cstdint>
#include <utility>

#include "scheduler/text/tokenizer/unicode.h"

namespace cistern::tokenizer {
namespace {

// Each of these goes between the brackets of a character class. They are needed because PCRE2's own
// \s also matches U+180E, and its \w does not match combining marks.
constexpr std::string_view kSpace =
    R"(\t-\r \x85\xA0\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";
constexpr std::string_view kNotSpace = R"(\S\x{180E})";
constexpr std::string_view kEnclosedLetters =
    R"(\x{24B6}-\x{24E9}\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189})";
constexpr std::string_view kRecentHan = R"(\x{2B739}\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";

// Oniguruma takes these for word characters, but only outside a class.
constexpr std::string_view kLatin1Numbers = R"(\xB2\xB3\xB9\xBC-\xBE)";

bool IsCategory(std::string_view name) { return name.size() <= 2 && name != "Yi"; }

// In Oniguruma, \p{Han} matches that script alone. In PCRE2 it also matches the characters that the
// script shares with others, unless the name has the prefix "sc:".
std::string Property(char p_or_capital_p, std::string_view name) {
  const bool is_script = !IsCategory(name);
  return fmt::format("\\{}{{{}{}}}", p_or_capital_p, is_script ? "sc:" : "", name);
}

std::string PropertyMembers(std::string_view name) {
  std::string members = Property('p', name);
  if (name == "Han") members += kRecentHan;
  for (const CharacterRange& range : RecentCharacters()) {
    if (!range.category.starts_with(name)) continue;
    members += fmt::format(R"(\x{{{:X}}}-\x{{{:X}}})", uint32_t{range.first}, uint32_t{range.last});
  }
  return members;
}

std::string WordMembers(bool in_class) {
  std::string members;
  for (const char* category : {"L", "M", "Nd", "Nl", "Pc"}) members += PropertyMembers(category);
  members += kEnclosedLetters;
  if (!in_class) members += kLatin1Numbers;
  return members;
}

absl::Status Unsupported(std::string_view construct) {
  return Invalid("{} is not supported in a pattern", construct);
}

class Translator {
 public:
  explicit Translator(std::string_view pattern) : rest_(pattern) {}

  absl::StatusOr<std::string> Run() && {
    while (!rest_.empty()) {
      if (Consume("\\")) {
        RETURN_IF_ERROR(Escape());
      } else if (Consume("[")) {
        RETURN_IF_ERROR(OpenClass());
      } else {
        RETURN_IF_ERROR(in_class() ? InsideClass() : OutsideClass());
      }
    }
    return std::move(out_);
  }

 private:
  bool in_class() const { return class_depth_ > 0; }

  bool Consume(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view TakeWhileIn(std::string_view set) { return Take(rest_.find_first_not_of(set)); }

  // A class within a class is a union, so its brackets can be left out.
  absl::Status OpenClass() {
    if (in_class() && rest_.starts_with(':')) return Unsupported("a POSIX class");
    if (in_class() && rest_.starts_with('^')) return Unsupported("[^ within a class");
    if (!in_class()) out_ += Consume("^") ? "[^" : "[";
    if (Consume("]")) out_ += "\\]";
    if (Consume("-")) out_ += "\\-";
    ++class_depth_;
    return absl::OkStatus();
  }

  absl::Status InsideClass() {
    if (rest_.starts_with("&&")) return Unsupported("&&");
    if (Consume("]")) {
      if (--class_depth_ == 0) out_ += ']';
    } else if (rest_.starts_with("-]") || rest_.starts_with('^')) {
      out_ += '\\';
      out_ += Take(1);
    } else {
      out_ += Take(1);
    }
    return absl::OkStatus();
  }

  absl::Status OutsideClass() {
    if (rest_.starts_with("(*")) return Unsupported("(*");
    if (Consume("(?")) {
      const std::string_view flags = TakeWhileIn("-imsx");
      if (flags.find_first_of("msx") != std::string_view::npos) return Unsupported("a flag but i");
      out_ += fmt::format("(?{}", flags);
    } else if (Consume("{")) {
      const std::string_view bounds = TakeWhileIn(",0123456789");
      // Oniguruma reads these as a repeat of a repeat.
      const bool is_exact = bounds.find(',') == std::string_view::npos;
      if (!bounds.empty() && (rest_.starts_with("}+") || (is_exact && rest_.starts_with("}?")))) {
        return Unsupported(fmt::format("{{{}{}", bounds, Take(2)));
      }
      const bool lacks_minimum = bounds.size() > 1 && bounds[0] == ',' && rest_.starts_with('}');
      out_ += fmt::format("{{{}{}", lacks_minimum ? "0" : "", bounds);
    } else {
      out_ += Take(1);
    }
    return absl::OkStatus();
  }

  absl::Status Escape() {
    if (rest_.empty()) return Invalid("a pattern ends in a backslash");
    const char letter = Take(1)[0];
    const bool negated = absl::ascii_isupper(letter);
    switch (absl::ascii_tolower(letter)) {
      case 'p':
        return PropertyEscape(negated);
      case 's':
        AppendSet(kSpace, kNotSpace, negated);
        return absl::OkStatus();
      case 'd':
        AppendSet(PropertyMembers("Nd"), "\\D", negated);
        return absl::OkStatus();
      case 'w':
        if (negated && in_class()) return Unsupported("\\W within a class");
        AppendSet(WordMembers(in_class()), {}, negated);
        return absl::OkStatus();
      case 'b':
        if (in_class()) return Unsupported("\\b within a class");
        out_ += fmt::format("(?(?<=[{0}])(?{1}[{0}])|(?{2}[{0}]))", WordMembers(false),
                            negated ? '=' : '!', negated ? '!' : '=');
        return absl::OkStatus();
      default:
        return CharacterEscape(letter);
    }
  }

  absl::Status CharacterEscape(char letter) {
    constexpr std::string_view kSameInBoth = "aefnrtxAzZ";
    if (letter == 'u') {
      out_ += fmt::format("\\x{{{}}}", Take(4));
    } else if (letter == 'x' && Consume("{")) {
      out_ += fmt::format("\\x{{{}", TakeWhileIn("0123456789abcdefABCDEF"));
    } else if (letter == 'v') {
      out_ += "\\x0B";
    } else if (absl::ascii_isalnum(letter) && kSameInBoth.find(letter) == std::string_view::npos) {
      return Unsupported(fmt::format("\\{}", letter));
    } else {
      out_ += {'\\', letter};
    }
    return absl::OkStatus();
  }

  absl::Status PropertyEscape(bool negated) {
    if (!Consume("{")) return Unsupported("\\p without braces");
    if (Consume("^")) negated = !negated;
    const std::string_view name = Take(rest_.find('}'));
    if (!Consume("}") || name.empty()) return Invalid("a pattern's \\p{{}} is incomplete");
    AppendSet(PropertyMembers(name), Property('P', name), negated);
    return absl::OkStatus();
  }

  // Appends a set of characters, or its complement. PCRE2 cannot negate part of a class, so within
  // a class the complement must be given explicitly, as `complement`.
  void AppendSet(std::string_view members, std::string_view complement, bool negated) {
    if (in_class()) {
      out_ += negated ? complement : members;
    } else {
      out_ += fmt::format("[{}{}]", negated ? "^" : "", members);
    }
  }

  std::string_view rest_;
  std::string out_;
  int class_depth_ = 0;
};

}  // namespace

absl::StatusOr<std::string> TranslateRegex(std::string_view pattern) {
  return Translator(pattern).Run();
}

}  // namespace cistern::tokenizer
