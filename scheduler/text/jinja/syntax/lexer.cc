#include "scheduler/text/jinja/syntax/lexer.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "common/utf8.h"
#include "scheduler/text/jinja/error.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

using Type = Token::Type;
constexpr size_t kNotFound = std::string_view::npos;

// Every kind of line end becomes "\n", and one at the very end is dropped.
std::string NormalizeLineEnds(std::string_view source) {
  std::string out(source);
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &out);
  if (out.ends_with('\n')) out.pop_back();
  return out;
}

bool IsNameByte(char byte) { return absl::ascii_isalnum(byte) || byte == '_'; }

// If `text` starts with `{% name %}`, returns the length of that tag without its closing delimiter.
std::optional<size_t> MatchBareTag(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return std::nullopt;
  std::string_view rest = text.substr(2);
  if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
  rest = WithoutLeadingSpace(rest);
  if (!rest.starts_with(name)) return std::nullopt;
  rest = WithoutLeadingSpace(rest.substr(name.size()));
  if (!rest.starts_with("%}") && !rest.starts_with("-%}") && !rest.starts_with("+%}")) {
    return std::nullopt;
  }
  return text.size() - rest.size();
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : rest_(source), line_(line) {}

  std::vector<Token> Run() {
    while (true) {
      ReadText(FindOpening());
      if (rest_.empty()) break;
      if (rest_.starts_with("{#")) {
        SkipComment();
      } else if (const std::optional<size_t> length = MatchBareTag(rest_, "raw")) {
        Take(*length);
        ReadRaw();
      } else {
        ReadTag();
      }
    }
    Emit(Type::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char Peek(size_t offset = 0) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view Take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  bool Accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    Take(text.size());
    return true;
  }

  void SkipSpace() { Take(rest_.size() - WithoutLeadingSpace(rest_).size()); }

  void Emit(Type type, std::string_view text, Value number = {}) {
    tokens_.push_back({type, line_, std::string(text), std::move(number)});
  }

  size_t FindOpening() const {
    for (size_t at = rest_.find('{'); at != kNotFound; at = rest_.find('{', at + 1)) {
      const char next = Peek(at + 1);
      if (next == '{' || next == '%' || next == '#') return at;
    }
    return rest_.size();
  }

  // Reads the text before a tag. The tag's "-" or "+" decides how much trailing space is kept.
  void ReadText(size_t length) {
    std::string_view text = rest_.substr(0, length);
    const char sign = Peek(length + 2);
    if (sign == '-') {
      text = WithoutTrailingSpace(text);
    } else if (length < rest_.size() && Peek(length + 1) != '{' && sign != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || at_line_start_) &&
          WithoutLeadingSpace(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) Emit(Type::kText, text);
    Take(length);
  }

  // Reads a closing delimiter, and the space after it that its sign removes.
  bool AcceptClosing(std::string_view delimiter) {
    const bool is_block = delimiter != "}}";
    const char sign = Peek();
    const size_t sign_length = sign == '-' || (sign == '+' && is_block) ? 1 : 0;
    if (!rest_.substr(sign_length).starts_with(delimiter)) return false;
    Take(sign_length + delimiter.size());
    if (sign == '-') SkipSpace();
    if (is_block && sign_length == 0) Accept("\n");
    return true;
  }

  void SkipComment() {
    Take(Peek(2) == '-' || Peek(2) == '+' ? 3 : 2);
    const size_t end = rest_.find("#}");
    if (end == kNotFound) Fail("a comment is not closed");
    Take(end > 0 && (Peek(end - 1) == '-' || Peek(end - 1) == '+') ? end - 1 : end);
    AcceptClosing("#}");
  }

  void ReadRaw() {
    if (!Accept("%}")) AcceptClosing("%}");  // Only this tag keeps a line end that follows it.
    for (size_t at = rest_.find("{%"); at != kNotFound; at = rest_.find("{%", at + 1)) {
      if (const std::optional<size_t> length = MatchBareTag(rest_.substr(at), "endraw")) {
        ReadText(at);
        Take(*length);
        AcceptClosing("%}");
        return;
      }
    }
    Fail("'raw' has no 'endraw'");
  }

  void ReadTag() {
    const std::string_view closing = Peek(1) == '{' ? "}}" : "%}";
    Emit(Type::kDelimiter, Take(2));
    if (!Accept("-")) Accept("+");
    open_brackets_ = 0;
    while (true) {
      SkipSpace();
      if (rest_.empty()) Fail("expected '{}', found the end of the template", closing);
      if (open_brackets_ <= 0 && AcceptClosing(closing)) break;
      ReadToken();
    }
    Emit(Type::kDelimiter, closing);
  }

  void ReadToken() {
    const char first = Peek();
    if (first == '\'' || first == '"') {
      ReadString();
    } else if (absl::ascii_isdigit(first)) {
      ReadNumber();
    } else if (IsNameByte(first)) {
      Emit(Type::kName, Take(std::ranges::find_if_not(rest_, IsNameByte) - rest_.begin()));
    } else {
      ReadSymbol();
    }
  }

  void ReadSymbol() {
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (!Accept(symbol)) continue;
      Emit(Type::kSymbol, symbol);
      return;
    }
    const char symbol = Peek();
    if (std::string_view("+-*/%~<>=.,:|()[]{}").find(symbol) == kNotFound) {
      Fail("unexpected character '{}'", rest_.substr(0, OffsetOfCharacter(rest_, 1)));
    }
    if (symbol == '(' || symbol == '[' || symbol == '{') ++open_brackets_;
    if (symbol == ')' || symbol == ']' || symbol == '}') --open_brackets_;
    Emit(Type::kSymbol, Take(1));
  }

  size_t SkipDigits(size_t at, bool (*is_digit)(unsigned char) = absl::ascii_isdigit) const {
    while (is_digit(Peek(at)) || (Peek(at) == '_' && is_digit(Peek(at + 1)))) ++at;
    return at;
  }

  // The length of the float that starts here, or else of the integer.
  size_t FloatLength() const {
    size_t end = SkipDigits(0);
    if (Peek(end) == '.' && absl::ascii_isdigit(Peek(end + 1))) end = SkipDigits(end + 1);
    if (absl::ascii_tolower(Peek(end)) != 'e') return end;
    const size_t exponent = end + (Peek(end + 1) == '+' || Peek(end + 1) == '-' ? 2 : 1);
    return absl::ascii_isdigit(Peek(exponent)) ? SkipDigits(exponent) : end;
  }

  void ReadNumber() {
    const char prefix = Peek() == '0' ? absl::ascii_tolower(Peek(1)) : '\0';
    const int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    const bool is_index = tokens_.back().text == ".";  // As in `rows.0.1`.
    if (base != 10) Take(2);
    const size_t whole = SkipDigits(0, base == 16 ? absl::ascii_isxdigit : absl::ascii_isdigit);
    const size_t length = base != 10 || is_index ? whole : FloatLength();

    std::string digits(Take(length));
    std::erase(digits, '_');
    const char* end = digits.data() + digits.size();
    int64_t integer = 0;
    double real = 0;
    const auto [stop, error] = length == whole ? std::from_chars(digits.data(), end, integer, base)
                                               : std::from_chars(digits.data(), end, real);
    if (error != std::errc() || stop != end) Fail("unsupported number '{}'", Excerpt(digits));
    Emit(Type::kNumber, digits, length == whole ? Value(integer) : Value(real));
  }

  void ReadString() {
    const int first_line = line_;
    const std::string_view quote = Take(1);
    std::string text;
    while (!Accept(quote)) {
      if (rest_.empty()) {
        line_ = first_line;
        Fail("a string is not closed");
      }
      if (Accept("\\")) {
        ReadEscape(text);
      } else {
        text += Take(1);
      }
    }
    Emit(Type::kString, text);
  }

  void ReadEscape(std::string& out) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = Peek();
    if (const size_t at = kLetters.find(letter); at != kNotFound) {
      Take(1);
      out += kMeanings[at];
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      Take(1);
      const size_t length = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      AppendCharacter(ReadCharacterCode(16, length, length), out);
    } else if (letter >= '0' && letter <= '7') {
      AppendCharacter(ReadCharacterCode(8, 1, 3), out);
    } else if (letter == 'N') {
      Fail("unsupported escape '\\N'");
    } else if (!Accept("\n")) {
      out += '\\';
    }
  }

  char32_t ReadCharacterCode(int base, size_t min_digits, size_t max_digits) {
    const char* first = rest_.data();
    uint32_t code = 0;
    const size_t length =
        std::from_chars(first, first + std::min(max_digits, rest_.size()), code, base).ptr - first;
    if (length < min_digits || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      Fail("an escape in a string names no character");
    }
    Take(length);
    return code;
  }

  std::string_view rest_;
  int& line_;
  bool at_line_start_ = true;
  int open_brackets_ = 0;  // While any is open, "}}" is two braces.
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source, int& line) {
  const std::string normalized = NormalizeLineEnds(source);
  line = 1;
  return Lexer(normalized, line).Run();
}

}  // namespace cistern::jinja
