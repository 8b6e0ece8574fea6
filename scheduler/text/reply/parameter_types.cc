#include "scheduler/text/reply/parameter_types.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "scheduler/json/reader.h"
#include "scheduler/text/jinja/value.h"

namespace cistern {
namespace {

// A reference to a later definition, or one that is reached deeper than this, may be of any type.
constexpr size_t kMaxDefinitions = 2048;
constexpr int kMaxDepth = 16;

JsonTypes TypesNamed(JsonValue name) {
  constexpr std::pair<std::string_view, JsonTypes> kNames[] = {
      {"null", kNullType},       {"boolean", kBooleanType},
      {"integer", kIntegerType}, {"number", kIntegerType | kFractionType},
      {"string", kStringType},   {"array", kArrayType},
      {"object", kObjectType}};
  if (!name.is(JsonValue::Type::kString)) return kAnyType;
  const auto* found = std::ranges::find(kNames, name.AsString(), [](auto e) { return e.first; });
  return found == std::end(kNames) ? kAnyType : found->second;
}

JsonTypes TypesOfValue(JsonValue value) { return TypesBeginningWith(value.text().front()); }

template <typename TypesOf>
JsonTypes UnionOver(JsonValue list, TypesOf types_of) {
  JsonTypes types = 0;
  for (const JsonValue item : list) types |= types_of(item);
  return types;
}

// Visits an object's members. Anything else has none.
template <typename Visit>
void ForEachMember(JsonValue object, Visit visit) {
  if (!object.is(JsonValue::Type::kObject)) return;
  for (auto member = object.begin(); member != JsonValue::end(); ++member) {
    visit(member.key().AsString(), *member);
  }
}

// Works out the types of one schema's parts. Each definition is read once, so that takes linear
// time however they refer to each other.
class SchemaReader {
 public:
  explicit SchemaReader(JsonValue root) {
    ForEachMember(root, [&](const std::string& section, JsonValue definitions) {
      if (section != "$defs" && section != "definitions") return;
      ForEachMember(definitions, [&](const std::string& name, JsonValue schema) {
        if (definitions_.size() == kMaxDefinitions) return;
        definitions_[StableHash().Add("#/").Add(section).Add("/").Add(name).value()] = {schema};
      });
    });
  }

  // Visits the properties that `schema` declares, itself or through others.
  template <typename Visit>
  void ForEachProperty(JsonValue schema, Visit visit, int depth = 0) {
    if (depth > kMaxDepth) return;
    ForEachMember(schema, [&](const std::string& keyword, JsonValue value) {
      if (keyword == "properties") {
        ForEachMember(value, visit);
      } else if (keyword == "allOf" || keyword == "anyOf" || keyword == "oneOf") {
        for (const JsonValue part : value) ForEachProperty(part, visit, depth + 1);
      } else if (Definition* target = keyword == "$ref" ? Find(value) : nullptr) {
        if (!std::exchange(target->is_listed, true)) {
          ForEachProperty(target->schema, visit, depth + 1);
        }
      }
    });
  }

  JsonTypes TypesOf(JsonValue schema, int depth = 0) {
    JsonTypes types = kAnyType;
    if (depth > kMaxDepth) return types;
    const auto types_of_part = [&](JsonValue part) { return TypesOf(part, depth + 1); };
    ForEachMember(schema, [&](const std::string& keyword, JsonValue value) {
      if (keyword == "type") {
        types &=
            value.is(JsonValue::Type::kArray) ? UnionOver(value, TypesNamed) : TypesNamed(value);
      } else if (keyword == "const") {
        types &= TypesOfValue(value);
      } else if (keyword == "enum") {
        types &= UnionOver(value, TypesOfValue);
      } else if (keyword == "anyOf" || keyword == "oneOf") {
        types &= UnionOver(value, types_of_part);
      } else if (keyword == "allOf") {
        for (const JsonValue part : value) types &= types_of_part(part);
      } else if (Definition* target = keyword == "$ref" ? Find(value) : nullptr) {
        if (!target->types) {
          target->types = kAnyType;  // For a definition that refers to itself.
          target->types = types_of_part(target->schema);
        }
        types &= *target->types;
      }
    });
    return types;
  }

 private:
  struct Definition {
    JsonValue schema;
    std::optional<JsonTypes> types;
    bool is_listed = false;  // Its properties have been visited.
  };

  Definition* Find(JsonValue reference) {
    if (!reference.is(JsonValue::Type::kString)) return nullptr;
    const auto found = definitions_.find(StableHash().Add(reference.AsString()).value());
    return found == definitions_.end() ? nullptr : &found->second;
  }

  std::map<uint64_t, Definition> definitions_;  // By the hash of a reference to it.
};

}  // namespace

JsonTypes TypesBeginningWith(char byte) {
  if (byte == '-' || absl::ascii_isdigit(byte)) return kIntegerType | kFractionType;
  switch (absl::ascii_tolower(byte)) {
    case 'n':
      return kNullType;
    case 't':
    case 'f':
      return kBooleanType;
    case '[':
      return kArrayType;
    case '{':
      return kObjectType;
    default:
      return kStringType;
  }
}

void ParameterTypes::Add(std::string_view tool, std::string_view schema) {
  const absl::StatusOr<JsonValue> root = JsonValue::Parse(schema, jinja::kMaxValueDepth);
  if (!root.ok()) return;
  SchemaReader reader(*root);
  const StableHash prefix = HashFor(tool);
  reader.ForEachProperty(*root, [&](const std::string& key, JsonValue property) {
    const JsonTypes types = reader.TypesOf(property);
    if (types != kAnyType) types_.emplace_back(StableHash(prefix).Add(key).value(), types);
  });
}

void ParameterTypes::Seal() {
  std::ranges::sort(types_);
  types_.shrink_to_fit();
}

JsonTypes ParameterTypes::Find(StableHash key) const {
  // The branches of an anyOf may each declare it.
  JsonTypes types = 0;
  for (const auto& entry :
       std::ranges::equal_range(types_, key.value(), {}, [](auto each) { return each.first; })) {
    types |= entry.second;
  }
  return types == 0 ? kAnyType : types;
}

}  // namespace cistern
