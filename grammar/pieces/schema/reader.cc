#include "grammar/pieces/schema/reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "grammar/pieces/schema/formats.h"
#include "grammar/pieces/schema/numbers.h"
#include "grammar/pieces/schema/validation.h"
#include "grammar/pieces/text/regex.h"

namespace cistern::pieces {
namespace {

// Of $ref, allOf, anyOf and the like, inside each other for one value.
constexpr int kMaxCombinedDepth = 64;

constexpr std::pair<std::string_view, Types> kTypeNames[] = {
    {"object", kObject}, {"array", kArray},     {"string", kString}, {"integer", kInteger},
    {"number", kNumber}, {"boolean", kBoolean}, {"null", kNull}};

bool IsSchema(const Json& json) { return json.is_object() || json.is_boolean(); }

bool IsListOfStrings(const Json& json) {
  return json.is_array() && std::ranges::all_of(json, &Json::is_string);
}

// Such a number may have been an integer that was rounded as it was parsed.
bool HasHugeNumber(const Json& json) {
  if (json.is_structured()) return std::ranges::any_of(json, HasHugeNumber);
  return json.is_number_float() && std::abs(json.get<double>()) > 0x1p53;
}

bool IsUsualAnnotation(std::string_view name) {
  constexpr std::string_view kNames[] = {
      "contentEncoding", "contentMediaType", "contentSchema", "default", "definitions",
      "deprecated",      "description",      "examples",      "id",      "readOnly",
      "title",           "writeOnly"};
  return name.starts_with('$') || name.starts_with("x-") || std::ranges::count(kNames, name) > 0;
}

class Reader {
 public:
  Reader(const Document& document, const std::set<Place>& dropped, Workspace& workspace)
      : document_(document), dropped_(dropped), workspace_(workspace) {}

  const Schema& Read() {
    const Schema* root = SchemaAt(document_.root());
    RefuseIfNoKeyword(*document_.root().json, *root);
    // A queue, so that a long chain of references takes no stack.
    for (size_t i = 0; i < found_.size() && !workspace_.effort().exhausted(); ++i) {
      ReadKeywords(found_[i].first, *found_[i].second);
    }
    for (const auto& [location, schema] : found_) {
      // Without one of its keywords, a negated schema would rule out more than it should.
      if (schema->negated != nullptr && HasSkippedKeyword(*schema->negated))
        schema->negated = nullptr;
    }
    for (const auto& [location, schema] : found_) CombinedDepth(*schema, 0);
    return *root;
  }

 private:
  // One keyword of one schema. A method that reads it returns what is wrong with it.
  struct Use {
    const Location& owner;
    std::string_view keyword;
    const Json& value;
    Schema& schema;
  };

  struct Keyword {
    std::string_view name;
    absl::Status (Reader::*read)(const Use&);
    Types about = 0;
    Draft first = Draft::k4;
    Draft last = Draft::k2020;
  };

  // Any other keyword is an annotation, or is read with one of these.
  static const Keyword* FindKeyword(std::string_view name) {
    static constexpr Keyword kKeywords[] = {
        {"$schema", &Reader::Dialect},
        {"$ref", &Reader::Reference},
        {"$dynamicRef", &Reader::Unenforceable},
        {"$recursiveRef", &Reader::Unenforceable},
        {"type", &Reader::Type},
        {"enum", &Reader::Enumeration},
        {"const", &Reader::Enumeration, 0, Draft::k6},
        {"allOf", &Reader::Combination},
        {"anyOf", &Reader::Combination},
        {"oneOf", &Reader::Combination},
        {"discriminator", &Reader::Discriminator},
        {"not", &Reader::Subschema<&Schema::negated>},
        {"if", &Reader::Condition, 0, Draft::k7},
        {"minimum", &Reader::Limit, kNumber},
        {"maximum", &Reader::Limit, kNumber},
        {"exclusiveMinimum", &Reader::Limit, kNumber},
        {"exclusiveMaximum", &Reader::Limit, kNumber},
        {"multipleOf", &Reader::MultipleOf, kNumber},
        {"minLength", &Reader::Count<&Schema::length>, kString},
        {"maxLength", &Reader::Count<&Schema::length>, kString},
        {"pattern", &Reader::StringPattern, kString},
        {"format", &Reader::StringFormat},
        {"minItems", &Reader::Count<&Schema::num_items>, kArray},
        {"maxItems", &Reader::Count<&Schema::num_items>, kArray},
        {"items", &Reader::Items, kArray},
        {"prefixItems", &Reader::PrefixItems, kArray, Draft::k2020},
        {"uniqueItems", &Reader::UniqueItems, kArray},
        {"contains", &Reader::Unenforceable},
        {"unevaluatedItems", &Reader::Unenforceable},
        {"minProperties", &Reader::Count<&Schema::num_properties>, kObject},
        {"maxProperties", &Reader::Count<&Schema::num_properties>, kObject},
        {"properties", &Reader::Properties, kObject},
        {"patternProperties", &Reader::PatternProperties, kObject},
        {"additionalProperties", &Reader::Subschema<&Schema::other_properties>, kObject},
        {"unevaluatedProperties", &Reader::Subschema<&Schema::unevaluated_properties>, kObject},
        {"propertyNames", &Reader::Subschema<&Schema::property_names>, kObject, Draft::k6},
        {"required", &Reader::Required, kObject},
        {"dependencies", &Reader::Dependencies, kObject, Draft::k4, Draft::k7},
        {"dependentRequired", &Reader::Dependencies, kObject, Draft::k2019},
        {"dependentSchemas", &Reader::Dependencies, kObject, Draft::k2019},
    };
    const Keyword* found = std::ranges::find(kKeywords, name, &Keyword::name);
    return found == std::end(kKeywords) ? nullptr : found;
  }

  // Its keywords are read later.
  const Schema* SchemaAt(Location location) {
    if (workspace_.effort().exhausted()) return workspace_.never();
    const auto [entry, is_new] = schema_of_.try_emplace(location.json);
    if (is_new) {
      entry->second = &workspace_.NewSchema(location.path);
      found_.emplace_back(std::move(location), entry->second);
    }
    return entry->second;
  }

  Location LocationOf(const Use& use) const {
    return document_.Child(use.owner, use.keyword, use.value);
  }

  // A member or item of the keyword's value.
  const Schema* SchemaIn(const Use& use, std::string_view key, const Json& member) {
    return SchemaAt(document_.Child(LocationOf(use), key, member));
  }

  std::vector<const Schema*> SchemasIn(const Use& use) {
    std::vector<const Schema*> schemas;
    for (const Json& item : use.value)
      schemas.push_back(SchemaIn(use, std::to_string(schemas.size()), item));
    return schemas;
  }

  const Schema* Sibling(const Use& use, std::string_view keyword) {
    const auto member = use.owner.json->find(keyword);
    if (member == use.owner.json->end()) return nullptr;
    return SchemaAt(document_.Child(use.owner, keyword, *member));
  }

  Schema& Advisory(Schema& schema) {
    const auto [entry, is_new] = advisory_of_.try_emplace(&schema);
    if (is_new) schema.advisory = entry->second = &workspace_.NewSchema(schema.path);
    return *entry->second;
  }

  const Schema* AllOf(const Use& use, Conjunction parts) {
    Schema& all = workspace_.NewSchema(use.schema.path);
    std::erase(parts, nullptr);
    all.all_of = std::move(parts);
    return &all;
  }

  void ReadKeywords(const Location& location, Schema& schema) {
    const Json& json = *location.json;
    if (!IsSchema(json)) {
      workspace_.RefuseIfStrict({schema.path}, "must be an object or a boolean");
    } else if (json.is_boolean()) {
      schema.types = json.get<bool>() ? kAllTypes : 0;
    }
    if (!json.is_object()) return;

    const Draft oldest = document_.oldest_draft();
    const Draft newest = document_.newest_draft();
    const bool only_reference = oldest <= Draft::k7 && json.contains("$ref");
    for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
      const Keyword* keyword = FindKeyword(name);
      if (keyword == nullptr || (name != "oneOf" && dropped_.contains({schema.path, name})))
        continue;
      // Only in draft 2020 does `items` leave out those of `prefixItems`.
      const bool disputed = name == "items" && oldest != newest && json.contains("prefixItems");
      const bool applies = keyword->first <= oldest && newest <= keyword->last && !disputed &&
                           (!only_reference || name == "$ref");
      schema.implied_types |= keyword->about;
      const absl::Status status = (this->*keyword->read)(
          {location, keyword->name, value, applies ? schema : Advisory(schema)});
      workspace_.BlameIfExhausted(schema.path, name);
      if (status.ok()) continue;
      workspace_.RefuseIfStrict({schema.path, name}, std::string(MessageOf(status)));
      skipped_in_.insert(schema.path + '/');
    }
  }

  // An example, or a wrapper around a schema, is a valid schema that allows any value.
  void RefuseIfNoKeyword(const Json& json, const Schema& root) {
    if (!json.is_object()) return;
    const auto names = std::views::keys(json.get_ref<const Json::object_t&>());
    const auto stranger = std::ranges::find_if_not(names, IsUsualAnnotation);
    if (stranger == names.end() || std::ranges::any_of(names, FindKeyword)) return;
    workspace_.RefuseIfStrict(
        {root.path, *stranger},
        "is not a keyword of JSON Schema, and nothing beside it limits the value");
  }

  // In the schema, or in one that is written inside it.
  bool HasSkippedKeyword(const Schema& schema) const {
    const auto first = skipped_in_.lower_bound(schema.path + '/');
    return first != skipped_in_.end() && first->starts_with(schema.path + '/');
  }

  // Refuses a schema that combines itself, which no validator could finish either.
  int CombinedDepth(const Schema& schema, int above) {
    if (const auto known = depths_.find(&schema); known != depths_.end()) return known->second;
    int depth = 1;
    const auto visit = [&](const Schema* part) {
      if (part == nullptr || !workspace_.effort().Spend(1)) return;
      depth = std::max(depth, above < kMaxCombinedDepth ? 1 + CombinedDepth(*part, above + 1) : 2);
    };
    for (const Schema* part : schema.all_of) visit(part);
    for (const Union& group : schema.unions) std::ranges::for_each(group.branches, visit);
    visit(schema.negated);
    visit(schema.advisory);
    if (above + depth > kMaxCombinedDepth) {
      workspace_.Refuse({schema.path}, fmt::format("is part of a loop of `$ref`, or of a chain of "
                                                   "more than {} references and combinations",
                                                   kMaxCombinedDepth));
    }
    return depths_[&schema] = depth;
  }

  // NOLINTBEGIN(readability-convert-member-functions-to-static): they fill one table.
  absl::Status Unenforceable(const Use& /*use*/) { return Invalid("cannot be enforced"); }

  absl::Status Dialect(const Use& use) {
    if (!use.value.is_string()) return Invalid("must be a string");
    const Draft draft = DraftOf(use.value.get_ref<const std::string&>());
    if (draft == Draft::k3) return Invalid("names draft 3, and the oldest that is supported is 4");
    if (draft < document_.oldest_draft() || draft > document_.newest_draft())
      return Invalid("names another draft than the root's");
    return absl::OkStatus();
  }

  absl::Status Reference(const Use& use) {
    if (!use.value.is_string()) return Invalid("must be a string");
    ASSIGN_OR_RETURN(Location target, document_.Resolve(use.owner, use.value.get<std::string>()));
    use.schema.all_of.push_back(SchemaAt(std::move(target)));
    return absl::OkStatus();
  }

  absl::Status Type(const Use& use) {
    if (!use.value.is_string() && !IsListOfStrings(use.value))
      return Invalid("must be a type's name or a list of them");
    Types types = 0;
    for (const Json& name : use.value) {
      const auto* found = std::ranges::find(kTypeNames, name.get<std::string>(),
                                            [](const auto& each) { return each.first; });
      if (found == std::end(kTypeNames)) {
        return Invalid("must be object, array, string, integer, number, boolean or null");
      }
      types |= found->second;
    }
    use.schema.types = types;
    return absl::OkStatus();
  }

  absl::Status Enumeration(const Use& use) {
    if (use.keyword == "enum" && !use.value.is_array()) return Invalid("must be a list");
    if (HasHugeNumber(use.value))
      return Invalid("has a number that is too large to compare exactly");
    const std::optional<Constants> earlier = std::move(use.schema.constants);
    Constants& constants = use.schema.constants.emplace();
    const auto add = [&](const Json& value) {
      Constant constant = MakeConstant(value);
      if (earlier && !earlier->keys.contains(constant.key)) return;
      if (constants.keys.insert(constant.key).second)
        constants.values.push_back(std::move(constant));
    };
    if (use.keyword == "enum") {
      std::ranges::for_each(use.value, add);
    } else {
      add(use.value);
    }
    return absl::OkStatus();
  }

  absl::Status Combination(const Use& use) {
    if (!use.value.is_array() || use.value.empty())
      return Invalid("must be a list of one or more schemas");
    std::vector<const Schema*> schemas = SchemasIn(use);
    if (use.keyword == "allOf") {
      std::ranges::copy(schemas, std::back_inserter(use.schema.all_of));
    } else {
      const bool exclusive =
          use.keyword == "oneOf" && !dropped_.contains({use.schema.path, "oneOf"});
      use.schema.unions.push_back({use.keyword, std::move(schemas), exclusive});
    }
    return absl::OkStatus();
  }

  // Validators ignore it, but Pydantic cannot read a union's value that has no tag.
  absl::Status Discriminator(const Use& use) {
    const auto name = use.value.find("propertyName");
    if (name != use.value.end() && name->is_string() && use.owner.json->contains("oneOf"))
      Advisory(use.schema).required.push_back(name->get<std::string>());
    return absl::OkStatus();
  }

  template <const Schema* Schema::* kMember>
  absl::Status Subschema(const Use& use) {
    if (!IsSchema(use.value)) return Invalid("must be a schema");
    use.schema.*kMember = SchemaAt(LocationOf(use));
    return absl::OkStatus();
  }

  absl::Status Condition(const Use& use) {
    const Schema* then = Sibling(use, "then");
    const Schema* otherwise = Sibling(use, "else");
    if (then == nullptr && otherwise == nullptr) return absl::OkStatus();
    const Schema* condition = SchemaAt(LocationOf(use));
    use.schema.unions.push_back(
        {use.keyword,
         {AllOf(use, {condition, then}), AllOf(use, {workspace_.Not(condition), otherwise})}});
    return absl::OkStatus();
  }

  absl::Status Limit(const Use& use) {
    const bool is_lower = use.keyword.ends_with("inimum");
    bool exclusive = use.keyword.starts_with("exclusive");
    // In draft 4, the exclusive keywords are flags on the others.
    if (exclusive && use.value.is_boolean()) return absl::OkStatus();
    if (!use.value.is_number()) return Invalid("must be a number");
    const auto flag = use.owner.json->find(is_lower ? "exclusiveMinimum" : "exclusiveMaximum");
    exclusive =
        exclusive || (flag != use.owner.json->end() && flag->is_boolean() && flag->get<bool>());
    Interval interval;
    (is_lower ? interval.lower : interval.upper) = {NumberOf(use.value), exclusive};
    use.schema.interval = use.schema.interval & interval;
    return absl::OkStatus();
  }

  absl::Status MultipleOf(const Use& use) {
    if (!use.value.is_number() || NumberOf(use.value) <= 0)
      return Invalid("must be a number above 0");
    if (!IsExactDivisor(use.value.get<double>())) {
      return Invalid("cannot be enforced unless it is a multiple of 1/16, and at most 100000");
    }
    use.schema.multiple_of = use.value.get<double>();
    return absl::OkStatus();
  }

  template <Counts Schema::* kMember>
  absl::Status Count(const Use& use) {
    if (!use.value.is_number_integer() || NumberOf(use.value) < 0) {
      return Invalid("must be an integer of 0 or more");
    }
    // No reply is long enough to tell this count from any larger one.
    const int count = std::min<long double>(NumberOf(use.value), Counts::kUnbounded - 1);
    Counts& counts = use.schema.*kMember;
    (use.keyword.starts_with("min") ? counts.min : counts.max) = count;
    return absl::OkStatus();
  }

  absl::StatusOr<const Pattern*> PatternOf(const std::string& text) {
    const Pattern*& pattern = patterns_[text];
    if (pattern != nullptr) return pattern;
    Effort& effort = workspace_.effort();
    const absl::StatusOr<RegexNode> regex = ParseRegex(text, effort);
    if (!regex.ok()) return WithContext(regex.status(), "cannot be enforced");
    return pattern = workspace_.Keep(Pattern::Of(*regex, effort));
  }

  absl::Status StringPattern(const Use& use) {
    if (!use.value.is_string()) return Invalid("must be a string");
    ASSIGN_OR_RETURN(use.schema.pattern, PatternOf(use.value.get<std::string>()));
    return absl::OkStatus();
  }

  absl::Status StringFormat(const Use& use) {
    if (!use.value.is_string()) return Invalid("must be a string");
    const auto& name = use.value.get_ref<const std::string&>();
    if (name == "regex") return Invalid("cannot be enforced when it is \"regex\"");
    const std::optional<Format> format = FindFormat(name);
    if (!format) return absl::OkStatus();
    const Pattern*& pattern = formats_[name];
    if (pattern == nullptr)
      pattern = workspace_.Keep(
          {KnownRegex(format->regex, workspace_.effort()), Automaton::AnyTextOf(CharSet::All())});
    Schema& advisory = Advisory(use.schema);
    advisory.pattern = pattern;
    advisory.length = format->length;
    advisory.implied_types = kString;
    return absl::OkStatus();
  }

  absl::Status Items(const Use& use) {
    if (!use.value.is_array()) return Subschema<&Schema::other_items>(use);
    use.schema.other_items = Sibling(use, "additionalItems");
    return PrefixItems(use);
  }

  absl::Status PrefixItems(const Use& use) {
    if (!use.value.is_array()) return Invalid("must be a list of schemas");
    use.schema.prefix_items = SchemasIn(use);
    return absl::OkStatus();
  }

  absl::Status UniqueItems(const Use& use) {
    if (!use.value.is_boolean()) return Invalid("must be true or false");
    use.schema.unique_items = use.value.get<bool>();
    return absl::OkStatus();
  }

  absl::Status Properties(const Use& use) {
    if (!use.value.is_object()) return Invalid("must be an object");
    use.schema.lists_properties = true;
    for (const auto& [name, value] : use.value.get_ref<const Json::object_t&>()) {
      use.schema.AddProperty(name, SchemaIn(use, name, value));
    }
    return absl::OkStatus();
  }

  absl::Status PatternProperties(const Use& use) {
    if (!use.value.is_object()) return Invalid("must be an object");
    use.schema.lists_properties = true;
    for (const auto& [text, value] : use.value.get_ref<const Json::object_t&>()) {
      const absl::StatusOr<const Pattern*> pattern = PatternOf(text);
      if (!pattern.ok()) {
        // If the keyword is dropped, any name may be one that it allowed.
        ASSIGN_OR_RETURN(const Pattern* any, PatternOf(""));
        use.schema.pattern_properties.emplace_back(any, AllOf(use, {}));
        return pattern.status();
      }
      use.schema.pattern_properties.emplace_back(*pattern, SchemaIn(use, text, value));
    }
    return absl::OkStatus();
  }

  absl::Status Required(const Use& use) {
    if (!IsListOfStrings(use.value)) return Invalid("must be a list of names");
    for (const Json& name : use.value) use.schema.required.push_back(name.get<std::string>());
    return absl::OkStatus();
  }

  // Each property is either absent, or present with what depends on it.
  absl::Status Dependencies(const Use& use) {
    if (!use.value.is_object()) return Invalid("must be an object");
    for (const auto& [name, value] : use.value.get_ref<const Json::object_t&>()) {
      if (workspace_.effort().exhausted()) break;
      Schema& absent = workspace_.NewSchema(use.schema.path);
      absent.AddProperty(name, workspace_.never());
      Schema& present = workspace_.NewSchema(use.schema.path);
      present.types = kObject;
      present.required = {name};
      if (IsSchema(value)) {
        present.all_of = {SchemaIn(use, name, value)};
      } else {
        RETURN_IF_ERROR(Required({use.owner, use.keyword, value, present}));
      }
      use.schema.unions.push_back({use.keyword, {&absent, &present}});
    }
    return absl::OkStatus();
  }
  // NOLINTEND(readability-convert-member-functions-to-static)

  const Document& document_;
  const std::set<Place>& dropped_;
  Workspace& workspace_;
  std::deque<std::pair<Location, Schema*>> found_;
  std::map<const Json*, Schema*> schema_of_;
  std::map<const Schema*, Schema*> advisory_of_;
  std::map<const Schema*, int> depths_;
  std::set<std::string> skipped_in_;  // Paths, each with a final slash.
  std::map<std::string, const Pattern*> patterns_;
  std::map<std::string, const Pattern*> formats_;
};

}  // namespace

const Schema& ReadSchema(const Document& document, const std::set<Place>& dropped,
                         Workspace& workspace) {
  return Reader(document, dropped, workspace).Read();
}

}  // namespace cistern::pieces
