#include "scheduler/text/jinja/print.h"

#include <cmath>

#include "common/utf8.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

// Appends `text`, with `escape(character)` in place of each character for which that is not empty.
template <typename Escape>
void AppendEscaped(TextBuilder& out, const Value& text, const Escape& escape) {
  std::string_view rest = text.as_string();
  out.budget().SpendOnItems(rest.size());
  auto plain = rest.begin();
  while (!rest.empty()) {
    auto at = rest.begin();
    const std::string escaped = escape(PopFirstCharacter(rest));
    if (escaped.empty()) continue;
    out.AppendText(Substring(text, {plain, at}));
    out.AppendInPlaceOf(text, {at, rest.begin()}, escaped);
    plain = rest.begin();
  }
  out.AppendText(Substring(text, {plain, rest.begin()}));
}

// The escapes that Python and JSON share.
std::string ShortEscape(char32_t character, char quote) {
  if (character == '\n') return "\\n";
  if (character == '\r') return "\\r";
  if (character == '\t') return "\\t";
  if (character == '\\' || character == static_cast<char32_t>(quote)) {
    return {'\\', static_cast<char>(character)};
  }
  return {};
}

void AppendStringRepr(TextBuilder& out, const Value& text) {
  const auto has = [&](char byte) { return text.as_string().find(byte) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  out.AppendForeign(quote);
  AppendEscaped(out, text, [quote](char32_t character) {
    std::string escaped = ShortEscape(character, quote[0]);
    if (!escaped.empty() || IsPrintable(character)) return escaped;
    const auto code = static_cast<uint32_t>(character);
    if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
    return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
  out.AppendForeign(quote);
}

std::string FloatRepr(double number) {
  if (std::isnan(number)) return "nan";
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

void AppendListRepr(TextBuilder& out, const Value& list) {
  const bool is_tuple = list.is(Kind::kTuple);
  out.AppendForeign(is_tuple ? "(" : "[");
  std::string_view separator;
  for (const Value& item : list.as_list()) {
    out.AppendForeign(std::exchange(separator, ", "));
    AppendRepr(out, item);
  }
  out.AppendForeign(!is_tuple ? "]" : list.as_list().size() == 1 ? ",)" : ")");
}

void AppendDictRepr(TextBuilder& out, const Dict& dict) {
  out.AppendForeign("{");
  std::string_view separator;
  for (const auto& [key, item] : dict) {
    out.AppendForeign(std::exchange(separator, ", "));
    AppendRepr(out, key);
    out.AppendForeign(": ");
    AppendRepr(out, item);
  }
  out.AppendForeign("}");
}

class JsonWriter {
 public:
  JsonWriter(TextBuilder& out, const JsonStyle& style) : out_(out), style_(style) {}

  void Write(const Value& value) {
    if (value.is(Kind::kString)) {
      WriteString(value);
    } else if (IsListOrTuple(value)) {
      WriteAll("[", value.as_list(), "]", [this](const Value& item) { Write(item); });
    } else if (value.is(Kind::kDict)) {
      WriteDict(value.as_dict());
    } else {
      WriteScalar(value);
    }
  }

 private:
  void WriteScalar(const Value& value) {
    if (value.is(Kind::kNone)) {
      out_.AppendForeign("null");
    } else if (value.is(Kind::kBool)) {
      out_.AppendForeign(value.as_bool() ? "true" : "false");
    } else if (!IsNumber(value)) {
      Fail("cannot write {} as JSON", TypeName(value));
    } else if (const double number = value.as_float(); !std::isfinite(number)) {
      out_.AppendForeign(std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
    } else {
      out_.AppendForeign(IsInteger(value) ? std::to_string(value.as_int()) : FloatRepr(number));
    }
  }

  void WriteString(const Value& text) {
    out_.AppendForeign("\"");
    AppendEscaped(out_, text, [this](char32_t character) -> std::string {
      if (character == '\b') return "\\b";
      if (character == '\f') return "\\f";
      std::string escaped = ShortEscape(character, '"');
      const bool is_plain = character >= ' ' && (character <= '~' || !style_.ensure_ascii);
      if (!escaped.empty() || is_plain) return escaped;
      const auto code = static_cast<uint32_t>(character);
      if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10),
                         0xDC00 + (code & 0x3FF));
    });
    out_.AppendForeign("\"");
  }

  void WriteDict(const Dict& dict) {
    Budget& budget = out_.budget();
    Charge charge;
    std::vector<const Dict::value_type*> entries;
    charge.Add(budget, dict.size() * sizeof(void*));
    entries.reserve(dict.size());
    for (const auto& entry : dict) entries.push_back(&entry);
    if (style_.sort_keys) {
      HeapSort(entries, [&](const auto* left, const auto* right) {
        return Compare(budget, Operator::kLess, left->first, right->first);
      });
    }
    WriteAll("{", entries, "}", [this](const auto* entry) {
      WriteKey(entry->first);
      out_.AppendText(style_.key_separator);
      Write(entry->second);
    });
  }

  void WriteKey(const Value& key) {
    if (key.is(Kind::kString)) {
      WriteString(key);
      return;
    }
    out_.AppendForeign("\"");
    WriteScalar(key);
    out_.AppendForeign("\"");
  }

  template <typename Items, typename WriteItem>
  void WriteAll(std::string_view open, const Items& items, std::string_view close,
                const WriteItem& write_item) {
    out_.AppendForeign(open);
    ++level_;
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out_.AppendText(style_.item_separator);
      BreakLine();
      write_item(items[i]);
    }
    --level_;
    if (!items.empty()) BreakLine();
    out_.AppendForeign(close);
  }

  void BreakLine() {
    if (!style_.indent) return;
    out_.AppendForeign("\n");
    for (int i = 0; i < level_; ++i) out_.AppendForeign(style_.indent->as_string());
  }

  TextBuilder& out_;
  const JsonStyle& style_;
  int level_ = 0;
};

}  // namespace

void AppendStr(TextBuilder& out, const Value& value) {
  if (value.is(Kind::kString)) {
    out.AppendText(value);
  } else if (!value.is(Kind::kUndefined)) {
    AppendRepr(out, value);
  }
}

void AppendRepr(TextBuilder& out, const Value& value) {
  switch (value.kind()) {
    case Kind::kNone:
      out.AppendForeign("None");
      break;
    case Kind::kUndefined:
      out.AppendForeign("Undefined");
      break;
    case Kind::kBool:
      out.AppendForeign(value.as_bool() ? "True" : "False");
      break;
    case Kind::kInt:  // Templates number their markers: '<|image_' ~ loop.index ~ '|>'.
      out.AppendAuthored(std::to_string(value.as_int()));
      break;
    case Kind::kFloat:
      out.AppendForeign(FloatRepr(value.as_float()));
      break;
    case Kind::kString:
      AppendStringRepr(out, value);
      break;
    case Kind::kList:
    case Kind::kTuple:
      AppendListRepr(out, value);
      break;
    case Kind::kDict:
      AppendDictRepr(out, value.as_dict());
      break;
    default:  // Python's text for most of these holds an address, so nothing can rely on it.
      out.AppendForeign(fmt::format("<{}>", TypeName(value)));
  }
}

Value ToText(Budget& budget, const Value& value) {
  if (value.is(Kind::kString)) return value;
  TextBuilder text(budget);
  AppendStr(text, value);
  return text.Finish();
}

Value EscapeHtml(Budget& budget, const Value& value) {
  if (ValueAccess::IsMarkup(value)) return value;
  TextBuilder out(budget);
  AppendEscaped(out, ToText(budget, value), [](char32_t character) -> std::string {
    if (character == '&') return "&amp;";
    if (character == '<') return "&lt;";
    if (character == '>') return "&gt;";
    if (character == '"') return "&#34;";
    return character == '\'' ? "&#39;" : "";
  });
  Value escaped = out.Finish();
  ValueAccess::SetMarkup(escaped, true);
  return escaped;
}

Value ToJson(Budget& budget, const Value& value, const JsonStyle& style) {
  TextBuilder out(budget);
  JsonWriter(out, style).Write(value);
  return out.Finish();
}

}  // namespace cistern::jinja
