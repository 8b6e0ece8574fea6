#include "scheduler/text/jinja/text.h"

#include <algorithm>

namespace cistern::jinja {
namespace {

size_t OffsetInObject(const Value& text, std::string_view part) {
  return part.data() - ValueAccess::Get<TextObject>(text).bytes.data();
}

// The index of the first span that ends after `offset`.
size_t FirstSpanAfter(const TextObject& text, size_t offset) {
  return std::ranges::upper_bound(text.authored, offset, {}, &Span::end) - text.authored.begin();
}

}  // namespace

Value Authored(std::string text) {
  const Span all{0, static_cast<uint32_t>(text.size())};
  Value value(std::move(text));
  if (all.end > 0) ValueAccess::Get<TextObject>(value).authored = {all};
  return value;
}

Value PartlyAuthored(std::string text, std::vector<Span> parts) {
  Value value(std::move(text));
  ValueAccess::Get<TextObject>(value).authored = std::move(parts);
  return value;
}

Value Substring(const Value& text, std::string_view part) {
  Value value = text;
  const size_t begin = part.empty() ? 0 : OffsetInObject(text, part);
  ValueAccess::SetSpan(value, begin, begin + part.size());
  return value;
}

Value Concatenate(Budget& budget, const Value& left, const Value& right) {
  const auto& object = ValueAccess::Get<TextObject>(left);
  if (object.charge.BelongsTo(budget) && left.as_string().size() == object.bytes.size()) {
    TextBuilder extended(budget, left);
    extended.AppendText(right);
    return extended.Finish();
  }
  TextBuilder joined(budget);
  joined.ReserveMore(left.as_string().size() + right.as_string().size());
  joined.AppendText(left);
  joined.AppendText(right);
  return joined.Finish();
}

void TextBuilder::AppendText(const Value& text) {
  const Span part = ValueAccess::SpanOf(text);
  if (part.begin == part.end) return;
  ReserveMore(part.end - part.begin);  // First, because `text` may be part of this very object.
  const size_t start = object().bytes.size();
  AppendForeign(text.as_string());

  const auto& source = ValueAccess::Get<TextObject>(text);
  for (size_t i = FirstSpanAfter(source, part.begin); i < source.authored.size(); ++i) {
    const Span span = source.authored[i];
    if (span.begin >= part.end) break;
    MarkAuthored(start + std::max(span.begin, part.begin) - part.begin,
                 start + std::min(span.end, part.end) - part.begin);
  }
}

void TextBuilder::AppendInPlaceOf(const Value& text, std::string_view original,
                                  std::string_view bytes) {
  const auto& source = ValueAccess::Get<TextObject>(text);
  const size_t offset = OffsetInObject(text, original);
  const size_t i = FirstSpanAfter(source, offset);
  Append(bytes, i < source.authored.size() && source.authored[i].begin <= offset);
}

Value TextBuilder::Finish() {
  ValueAccess::SetSpan(text_, 0, object().bytes.size());
  ValueAccess::SetMarkup(text_, false);
  return std::move(text_);
}

void TextBuilder::ReserveMore(size_t more_bytes) {
  std::string& bytes = object().bytes;
  const size_t needed = bytes.size() + more_bytes;
  const size_t most = budget_.max_text_bytes();
  if (needed > most) FailLimit("the rendered text is over {} bytes", most);
  if (needed <= bytes.capacity()) return;
  // The slack lets a template append a closing token to a long message without copying the message
  // again.
  constexpr size_t kSlackBytes = 64;
  const size_t wanted = std::max(needed + kSlackBytes, bytes.capacity() * 3 / 2);
  object().charge.Reserve(budget_, bytes, std::min(wanted, most));
}

void TextBuilder::Append(std::string_view bytes, bool authored) {
  budget_.SpendOnBytes(bytes.size());
  if (bytes.empty()) return;
  ReserveMore(bytes.size());
  const size_t start = object().bytes.size();
  object().bytes.append(bytes);
  if (authored) MarkAuthored(start, start + bytes.size());
}

void TextBuilder::MarkAuthored(size_t begin, size_t end) {
  std::vector<Span>& authored = object().authored;
  if (!authored.empty() && authored.back().end == begin) {
    authored.back().end = end;
    return;
  }
  budget_.Spend(1);
  object().charge.Push(budget_, authored,
                       {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)});
}

Value MakeText(Budget& budget, std::string_view bytes) {
  TextBuilder text(budget);
  text.AppendForeign(bytes);
  return text.Finish();
}

}  // namespace cistern::jinja
