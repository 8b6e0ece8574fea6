#include "scheduler/text/tokenizer/setting.h"

#include <cstdint>
#include <nlohmann/json.hpp>

namespace cistern::tokenizer {
namespace {

// Pre-tokenizing recurses once for each step.
constexpr size_t kMaxSteps = 64;

}  // namespace

Setting Setting::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  if (is_null()) return {nullptr, std::move(path)};
  const auto member = value_->find(key);
  return {member == value_->end() ? nullptr : &*member, std::move(path)};
}

bool Setting::is_null() const { return value_ == nullptr || value_->is_null(); }

bool Setting::is_empty() const {
  if (is_null()) return true;
  if (value_->is_string()) return AsString()->empty();
  return value_->is_boolean() ? !value_->get<bool>() : *value_ == 0;
}

absl::StatusOr<bool> Setting::AsBool(bool if_null) const {
  if (is_null()) return if_null;
  if (!value_->is_boolean()) return Invalid("{} must be true or false", path_);
  return value_->get<bool>();
}

absl::StatusOr<TokenId> Setting::AsTokenId() const {
  if (is_null() || !value_->is_number_unsigned() || value_->get<uint64_t>() >= kMaxVocabSize) {
    return Invalid("{} must be a token id under {}", path_, kMaxVocabSize);
  }
  return value_->get<TokenId>();
}

absl::StatusOr<std::string_view> Setting::AsString() const {
  if (is_null() || !value_->is_string()) return Invalid("{} must be a string", path_);
  return value_->get_ref<const std::string&>();
}

absl::StatusOr<std::vector<Setting>> Setting::AsList() const {
  if (is_null() || !value_->is_array()) return Invalid("{} must be a list", path_);
  std::vector<Setting> items;
  items.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    items.push_back({&item, fmt::format("{}[{}]", path_, items.size())});
  }
  return items;
}

absl::StatusOr<std::vector<std::string>> Setting::Keys() const {
  std::vector<std::string> keys;
  if (is_null()) return keys;
  if (!value_->is_object()) return Invalid("{} must be an object", path_);
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

absl::StatusOr<std::vector<Setting>> Setting::AsSteps(std::string_view list_key) const {
  std::vector<Setting> steps;
  if (is_null()) return steps;
  ASSIGN_OR_RETURN(const std::string_view type, (*this)["type"].AsString());
  if (type != "Sequence") return std::vector{*this};

  ASSIGN_OR_RETURN(const std::vector<Setting> items, (*this)[list_key].AsList());
  for (const Setting& item : items) {
    ASSIGN_OR_RETURN(const std::vector<Setting> inner, item.AsSteps(list_key));
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  if (steps.size() > kMaxSteps) return Invalid("{} has more than {} steps", path_, kMaxSteps);
  return steps;
}

absl::Status Setting::Unsupported() const {
  return Invalid("{} = {:.80} is not supported", path_,
                 is_null() ? "null" : value_->dump(-1, ' ', /*ensure_ascii=*/true));
}

}  // namespace cistern::tokenizer
