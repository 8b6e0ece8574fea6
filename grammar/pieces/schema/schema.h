// A JSON Schema after reading: references are pointers, and the drafts' differences are gone.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <cmath>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "grammar/pieces/text/automaton.h"
#include "grammar/pieces/text/counts.h"

namespace cistern::pieces {

using Json = nlohmann::ordered_json;

// A set of JSON types. The type "number" is both kInteger and kFraction.
using Types = unsigned;
inline constexpr Types kObject = 1;
inline constexpr Types kArray = 2;
inline constexpr Types kString = 4;
inline constexpr Types kInteger = 8;
inline constexpr Types kFraction = 16;
inline constexpr Types kBoolean = 32;
inline constexpr Types kNull = 64;
inline constexpr Types kNumber = kInteger | kFraction;
inline constexpr Types kAllTypes = 127;

// What validators say of a value. They differ on formats, on details of regular expressions, and
// on keywords of another draft. A reply must get kYes from what it is to satisfy, and kNo from
// what it is to fail.
enum class Verdict : uint8_t { kNo, kMaybe, kYes };

// One value that `enum` or `const` allows.
struct Constant {
  const Json* value;
  Types type;
  std::string key;  // Equal for equal values.
};

struct Constants {
  std::vector<Constant> values;
  absl::flat_hash_set<std::string> keys;
};

// A long double holds any double and any 64-bit integer exactly.
struct Bound {
  long double value;
  bool exclusive = false;
};

struct Interval {
  Bound lower = {-HUGE_VALL};
  Bound upper = {HUGE_VALL};

  Interval operator&(const Interval& other) const;
  bool empty() const;
};

struct RegexNode;

struct Pattern {
  Automaton narrow;  // The strings that every validator accepts.
  Automaton wide;    // All that any does, and perhaps more.

  static Pattern Of(const RegexNode& regex, Effort& effort);

  Verdict Matches(std::string_view text) const;
};

struct Schema;

// Schemas that must all hold.
using Conjunction = std::vector<const Schema*>;

// At least one branch must hold, or exactly one.
struct Union {
  std::string_view keyword;
  std::vector<const Schema*> branches;
  bool exclusive = false;
};

// A null pointer stands for an absent keyword.
struct Schema {
  std::string path;  // A JSON pointer, for errors.

  Types types = kAllTypes;
  Types implied_types = 0;  // Those that its keywords are about.
  std::optional<Constants> constants;

  Interval interval;
  std::optional<double> multiple_of;

  Counts length;
  const Pattern* pattern = nullptr;

  Counts num_items;
  std::vector<const Schema*> prefix_items;
  const Schema* other_items = nullptr;
  bool unique_items = false;

  Counts num_properties;
  bool lists_properties = false;   // It has `properties` or `patternProperties`, even if empty.
  std::vector<std::string> names;  // The keys of `properties`, in order.
  absl::flat_hash_map<std::string, const Schema*> properties;
  std::vector<std::pair<const Pattern*, const Schema*>> pattern_properties;
  const Schema* other_properties = nullptr;
  const Schema* unevaluated_properties = nullptr;
  const Schema* property_names = nullptr;
  std::vector<std::string> required;

  Conjunction all_of;
  std::vector<Union> unions;
  const Schema* negated = nullptr;

  // The keywords that only some validators apply. They are enforced, but never relied on to fail.
  const Schema* advisory = nullptr;

  void AddProperty(const std::string& name, const Schema* schema) {
    if (properties.emplace(name, schema).second) names.push_back(name);
  }

  const Schema* ItemAt(size_t index) const {
    return index < prefix_items.size() ? prefix_items[index] : other_items;
  }
};

}  // namespace cistern::pieces
