#include "grammar/pieces/schema/validation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/utf8.h"

namespace cistern::pieces {
namespace {

// Bounds the stack, as a value may be deep and a schema may be deep at each of its levels.
constexpr int kMaxDepth = 512;

Verdict Certainly(bool holds) { return holds ? Verdict::kYes : Verdict::kNo; }
Verdict Doubted(Verdict verdict) { return std::max(verdict, Verdict::kMaybe); }

Verdict Opposite(Verdict verdict) {
  return verdict == Verdict::kMaybe ? verdict : Certainly(verdict == Verdict::kNo);
}

Types TypeOf(const Json& value) {
  if (value.is_object()) return kObject;
  if (value.is_array()) return kArray;
  if (value.is_string()) return kString;
  if (value.is_number()) return value.is_number_float() ? kFraction : kInteger;
  return value.is_boolean() ? kBoolean : kNull;
}

std::string KeyOf(const Json& value) {
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> members;
  for (const auto& each : value.items()) {
    members.push_back(Json(each.key()).dump() + KeyOf(each.value()));
  }
  std::ranges::sort(members);
  std::string key = value.is_object() ? "{" : "[";
  for (const std::string& member : members) key += member + ',';
  return key + ')';
}

class Validator {
 public:
  explicit Validator(Effort& effort) : effort_(effort) {}

  Verdict Check(const Schema& schema, const Constant& constant) {
    if (depth_ == kMaxDepth) effort_.Exhaust();
    ++depth_;
    Verdict verdict = CheckOwnKeywords(schema, constant);
    if (verdict != Verdict::kNo && !effort_.exhausted())
      verdict = std::min(verdict, CheckCombined(schema, constant));
    --depth_;
    return verdict;
  }

  Verdict CheckOwnKeywords(const Schema& schema, const Constant& constant) {
    if (!effort_.Spend(1)) return Verdict::kMaybe;
    if ((schema.types & constant.type) == 0) return Verdict::kNo;
    if (schema.constants && !schema.constants->keys.contains(constant.key)) return Verdict::kNo;
    return CheckType(schema, constant);
  }

 private:
  Verdict CheckChild(const Schema* schema, const Json& child) {
    if (schema == nullptr || effort_.exhausted()) return Verdict::kYes;
    const Constant constant = MakeConstant(child);
    effort_.Spend(constant.key.size());
    return Check(*schema, constant);
  }

  Verdict CheckCombined(const Schema& schema, const Constant& constant) {
    Verdict verdict = Verdict::kYes;
    const auto need = [&verdict](Verdict each) { verdict = std::min(verdict, each); };
    for (const Schema* part : schema.all_of) need(Check(*part, constant));
    for (const Union& group : schema.unions) need(CheckUnion(group, constant));
    if (schema.negated != nullptr) need(Opposite(Check(*schema.negated, constant)));
    if (schema.advisory != nullptr) need(Doubted(Check(*schema.advisory, constant)));
    return verdict;
  }

  Verdict CheckUnion(const Union& group, const Constant& constant) {
    int num_certain = 0;
    int num_possible = 0;
    for (const Schema* branch : group.branches) {
      const Verdict verdict = Check(*branch, constant);
      if (verdict == Verdict::kYes && !group.exclusive) return verdict;
      num_certain += verdict == Verdict::kYes;
      num_possible += verdict != Verdict::kNo;
    }
    if (num_possible == 0 || num_certain > 1) return Verdict::kNo;
    return num_certain == 1 && num_possible == 1 ? Verdict::kYes : Verdict::kMaybe;
  }

  Verdict CheckType(const Schema& schema, const Constant& constant) {
    if (constant.type == kObject) return CheckObject(schema, *constant.value);
    if (constant.type == kArray) return CheckArray(schema, *constant.value);
    if (constant.type == kString) return CheckString(schema, TextOf(constant));
    if ((constant.type & kNumber) == 0) return Verdict::kYes;
    const long double number = NumberOf(*constant.value);
    if ((schema.interval & Interval{{number}, {number}}).empty()) return Verdict::kNo;
    if (!schema.multiple_of) return Verdict::kYes;
    // Validators divide in doubles, which round a large quotient.
    if (std::abs(number) > 1e11) return Verdict::kMaybe;
    return Certainly(std::fmod(number, *schema.multiple_of) == 0);
  }

  Verdict CheckString(const Schema& schema, std::string_view text) {
    effort_.Spend(text.size() / 16);
    if (!schema.length.Contains(CountCharacters(text))) return Verdict::kNo;
    return schema.pattern == nullptr ? Verdict::kYes : schema.pattern->Matches(text);
  }

  Verdict CheckArray(const Schema& schema, const Json& array) {
    Verdict verdict = Certainly(schema.num_items.Contains(array.size()));
    absl::flat_hash_set<std::string> seen;
    for (size_t i = 0; i < array.size() && effort_.Spend(1); ++i) {
      if (schema.unique_items && !seen.insert(KeyOf(array[i])).second) return Verdict::kNo;
      verdict = std::min(verdict, CheckChild(schema.ItemAt(i), array[i]));
    }
    return verdict;
  }

  Verdict CheckObject(const Schema& schema, const Json& object) {
    Verdict verdict = Certainly(schema.num_properties.Contains(object.size()));
    for (const std::string& name : schema.required) {
      if (!effort_.Spend(object.size()) || !object.contains(name)) return Verdict::kNo;
    }
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      if (!effort_.Spend(1 + schema.pattern_properties.size())) break;
      verdict = std::min({verdict, CheckChild(schema.property_names, Json(name)),
                          CheckProperty(schema, name, value)});
    }
    return verdict;
  }

  Verdict CheckProperty(const Schema& schema, const std::string& name, const Json& value) {
    const auto listed = schema.properties.find(name);
    Verdict covered = Certainly(listed != schema.properties.end());
    Verdict verdict = covered == Verdict::kYes ? CheckChild(listed->second, value) : Verdict::kYes;
    const auto need_unless = [&](Verdict exempt, const Schema* each) {
      verdict = std::min(verdict, std::max(exempt, CheckChild(each, value)));
    };
    for (const auto& [pattern, each] : schema.pattern_properties) {
      const Verdict matches = pattern->Matches(name);
      need_unless(Opposite(matches), each);
      covered = std::max(covered, matches);
    }
    need_unless(covered, schema.other_properties);
    need_unless(Doubted(covered), schema.unevaluated_properties);
    return verdict;
  }

  Effort& effort_;
  int depth_ = 0;
};

}  // namespace

Constant MakeConstant(const Json& value) { return {&value, TypeOf(value), KeyOf(value)}; }

std::span<const Constant> WordConstants() {
  static const Json kValues[] = {nullptr, true, false};
  static const Constant kConstants[] = {MakeConstant(kValues[0]), MakeConstant(kValues[1]),
                                        MakeConstant(kValues[2])};
  return kConstants;
}

Verdict Validate(const Schema& schema, const Constant& constant, Effort& effort) {
  return Validator(effort).Check(schema, constant);
}

Verdict ValidateOwnKeywords(const Schema& schema, const Constant& constant, Effort& effort) {
  return Validator(effort).CheckOwnKeywords(schema, constant);
}

Verdict ValidateName(const Schema& schema, const std::string& name, Effort& effort) {
  const Json value = name;
  return Validate(schema, MakeConstant(value), effort);
}

const std::string& TextOf(const Constant& constant) {
  return constant.value->get_ref<const std::string&>();
}

long double NumberOf(const Json& number) { return number.get<long double>(); }

}  // namespace cistern::pieces
