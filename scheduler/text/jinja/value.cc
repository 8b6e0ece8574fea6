#include "scheduler/text/jinja/value.h"

#include <bit>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

Value::Value(double number) : kind_(Kind::kFloat), bits_(std::bit_cast<int64_t>(number)) {}

Value::Value(std::string text) : kind_(Kind::kString) {
  ValueAccess::SetSpan(*this, 0, text.size());
  auto object = std::make_shared<TextObject>();
  object->bytes = std::move(text);
  object_ = std::move(object);
}

Value::Value(List items) : kind_(Kind::kList), depth_(1) {
  for (const Value& item : items) ValueAccess::TrackItem(*this, item);
  auto object = std::make_shared<ListObject>();
  if (!too_deep()) object->items = std::move(items);
  object_ = std::move(object);
}

Value::Value(Dict entries) : kind_(Kind::kDict), depth_(1) {
  for (const auto& [key, item] : entries) {
    ValueAccess::TrackItem(*this, key);
    ValueAccess::TrackItem(*this, item);
  }
  auto object = std::make_shared<DictObject>();
  if (!too_deep()) object->entries = std::move(entries);
  object_ = std::move(object);
}

double Value::as_float() const {
  return is(Kind::kFloat) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

std::string_view Value::as_string() const {
  if (object_ == nullptr) return {};
  const Span span = ValueAccess::SpanOf(*this);
  return {ValueAccess::Get<TextObject>(*this).bytes.data() + span.begin, span.end - span.begin};
}

const List& Value::as_list() const { return ValueAccess::Get<ListObject>(*this).items; }

const Dict& Value::as_dict() const { return ValueAccess::Get<DictObject>(*this).entries; }

const Value* Find(const Dict& dict, std::string_view key) {
  for (const auto& [name, value] : dict) {
    if (name.is(Kind::kString) && name.as_string() == key) return &value;
  }
  return nullptr;
}

}  // namespace cistern::jinja
