#include "grammar/pieces/schema/document.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "common/utf8.h"

namespace cistern::pieces {
namespace {

constexpr int kMaxDepth = 128;
constexpr int kMaxValues = 200'000;

// An object that keeps its order finds a key by a linear search.
constexpr int kMaxMembers = 10'000;

// These keep paths and ids short, as every subschema has a copy.
constexpr size_t kMaxKeyBytesInPath = 64;
constexpr size_t kMaxUriBytes = 1024;

constexpr std::string_view kWithNamedSchemas[] = {
    "$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"};
constexpr std::string_view kWithSchemas[] = {"additionalItems",
                                             "additionalProperties",
                                             "allOf",
                                             "anyOf",
                                             "contains",
                                             "else",
                                             "if",
                                             "items",
                                             "not",
                                             "oneOf",
                                             "prefixItems",
                                             "propertyNames",
                                             "then",
                                             "unevaluatedItems",
                                             "unevaluatedProperties"};

// Checks the limits in a pass that builds nothing.
class LimitCheck : public Json::json_sax_t {
 public:
  const absl::Status& status() const { return status_; }

  bool null() override { return Value(); }
  bool boolean(bool) override { return Value(); }
  bool number_integer(int64_t) override { return Value(); }
  bool number_unsigned(uint64_t) override { return Value(); }
  bool number_float(double, const std::string&) override { return Value(); }
  bool string(std::string&) override { return Value(); }
  bool binary(Json::binary_t&) override { return Value(); }
  bool start_object(size_t) override { return Open(); }
  bool start_array(size_t) override { return Open(); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool key(std::string&) override {
    return ++num_members_.back() <= kMaxMembers ||
           Fail(Invalid("an object in the schema has more than {} members", kMaxMembers));
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    return Fail(Invalid("the schema is not valid JSON, at byte {}", position));
  }

 private:
  bool Fail(absl::Status status) {
    status_ = std::move(status);
    return false;
  }

  bool Value() {
    return ++num_values_ <= kMaxValues ||
           Fail(Invalid("the schema is too large: it has more than {} JSON values", kMaxValues));
  }

  bool Open() {
    num_members_.push_back(0);
    if (num_members_.size() <= kMaxDepth) return Value();
    return Fail(Invalid("the schema is nested more than {} deep", kMaxDepth));
  }

  bool Close() {
    num_members_.pop_back();
    return true;
  }

  absl::Status status_;
  int num_values_ = 0;
  std::vector<int> num_members_;  // Of each open object or array.
};

void MakeWholeNumbersIntegers(Json& json) {
  if (json.is_structured()) {
    for (Json& child : json) MakeWholeNumbersIntegers(child);
  } else if (json.is_number_float()) {
    const double value = json.get<double>();
    if (value == std::trunc(value) && std::abs(value) <= 0x1p53) json = static_cast<int64_t>(value);
  }
}

std::string_view StringAt(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  if (member == object.end() || !member->is_string()) return {};
  return member->get_ref<const std::string&>();
}

// What is before the # of a URI, and what is after it.
std::pair<std::string_view, std::string_view> SplitFragment(std::string_view uri) {
  const size_t hash = uri.find('#');
  return {uri.substr(0, hash), hash == std::string_view::npos ? "" : uri.substr(hash + 1)};
}

// Dot segments are left as they are, so a reference that needs them removed is not found.
std::string JoinUri(std::string_view base, std::string_view reference) {
  if (reference.empty()) return std::string(base);
  if (reference.find(':') < reference.find('/')) return std::string(reference);
  size_t kept = base.rfind('/') + 1;
  const size_t authority = base.find("//");
  if (authority != std::string_view::npos && (reference[0] == '/' || kept == authority + 2)) {
    if (reference[0] == '/') reference.remove_prefix(1);
    return fmt::format("{}/{}", base.substr(0, base.find('/', authority + 2)), reference);
  }
  if (reference[0] == '/') kept = 0;
  return fmt::format("{}{}", base.substr(0, kept), reference);
}

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view digits = text.substr(i + 1, 2);
    uint8_t byte = 0;
    const bool escaped =
        text[i] == '%' && digits.size() == 2 &&
        std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end();
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

std::string KeyOfToken(std::string_view token) {
  std::string key;
  for (size_t i = 0; i < token.size(); ++i) {
    const std::string_view two = token.substr(i, 2);
    key += two == "~1" ? '/' : token[i];
    if (two == "~0" || two == "~1") ++i;
  }
  return key;
}

std::string TokenOfKey(std::string_view key) {
  std::string token;
  while (!key.empty() && token.size() < kMaxKeyBytesInPath) {
    const std::string_view character = PopFirstCharacterBytes(key);
    const bool is_control = static_cast<uint8_t>(character[0]) < ' ';
    token += character == "~" ? "~0" : character == "/" ? "~1" : is_control ? "?" : character;
  }
  return key.empty() ? token : token + "...";
}

const Json* ChildOf(const Json& parent, std::string_view key) {
  if (parent.is_array()) {
    size_t index = parent.size();
    const bool is_index = std::from_chars(key.begin(), key.end(), index).ptr == key.end();
    return is_index && index < parent.size() ? &parent[index] : nullptr;
  }
  const auto member = parent.find(key);
  return member == parent.end() ? nullptr : &*member;
}

}  // namespace

Draft DraftOf(std::string_view uri) {
  constexpr std::pair<std::string_view, Draft> kDrafts[] = {
      {"json-schema.org/draft-03/schema", Draft::k3},
      {"json-schema.org/draft-04/schema", Draft::k4},
      {"json-schema.org/draft-06/schema", Draft::k6},
      {"json-schema.org/draft-07/schema", Draft::k7},
      {"json-schema.org/draft/2019-09/schema", Draft::k2019}};
  for (const auto& [name, draft] : kDrafts) {
    if (SplitFragment(uri).first.ends_with(name)) return draft;
  }
  return Draft::k2020;
}

absl::StatusOr<Document> Document::Parse(std::string_view text) {
  LimitCheck check;
  if (!Json::sax_parse(text, &check)) return check.status();
  return Document(Json::parse(text));
}

Document::Document(Json root) : root_(std::make_unique<Json>(std::move(root))) {
  MakeWholeNumbersIntegers(*root_);
  draft_ = oldest_draft_ = newest_draft_ = DraftOf(StringAt(*root_, "$schema"));
  uri_of_resource_[root_.get()] = "";
  IndexIds(this->root());
  AddName(uri_of_resource_[root_.get()], this->root());
}

Document::Document(Document&&) noexcept = default;
Document::~Document() = default;

Location Document::Child(const Location& parent, std::string_view key, const Json& child) const {
  return {&child, parent.path + '/' + TokenOfKey(key),
          uri_of_resource_.contains(&child) ? &child : parent.resource};
}

absl::StatusOr<Location> Document::Resolve(const Location& from, std::string_view reference) const {
  if (has_inner_ids_ && oldest_draft_ != newest_draft_) {
    return Invalid("is ambiguous, as the schema has ids and names several drafts");
  }
  const auto [address, fragment] = SplitFragment(reference);
  const std::string uri = JoinUri(uri_of_resource_.at(from.resource), address);
  if (!fragment.empty() && fragment[0] != '/') return Named(fmt::format("{}#{}", uri, fragment));
  if (address.empty() && from.resource == root_.get()) return FollowPointer(root(), fragment);
  ASSIGN_OR_RETURN(Location resource, Named(uri));
  return FollowPointer(std::move(resource), fragment);
}

void Document::IndexIds(Location location) {
  const Json& json = *location.json;
  if (!json.is_object()) return;
  if (const std::string_view name = StringAt(json, "$schema"); !name.empty()) {
    oldest_draft_ = std::min(oldest_draft_, DraftOf(name));
    newest_draft_ = std::max(newest_draft_, DraftOf(name));
  }
  has_inner_ids_ |=
      &json != root_.get() && !(StringAt(json, "id").empty() && StringAt(json, "$id").empty());
  auto [address, anchor] = SplitFragment(StringAt(json, draft_ <= Draft::k4 ? "id" : "$id"));
  if (draft_ <= Draft::k7 && json.contains("$ref")) address = anchor = {};
  if (draft_ > Draft::k7) anchor = StringAt(json, "$anchor");
  const std::string uri =
      JoinUri(uri_of_resource_.at(location.resource), address).substr(0, kMaxUriBytes);
  if (!address.empty()) {
    location.resource = &json;
    uri_of_resource_[&json] = uri;
    AddName(uri, location);
  }
  if (!anchor.empty()) AddName(fmt::format("{}#{}", uri, anchor), location);

  for (const auto& [keyword, value] : json.get_ref<const Json::object_t&>()) {
    const bool has_named = std::ranges::count(kWithNamedSchemas, keyword) > 0;
    if (!has_named && std::ranges::count(kWithSchemas, keyword) == 0) continue;
    const Location holder = Child(location, keyword, value);
    if (has_named || value.is_array()) {
      for (const auto& each : value.items()) IndexIds(Child(holder, each.key(), each.value()));
    } else {
      IndexIds(holder);
    }
  }
}

// Two schemas of one name are enough to show that it is ambiguous.
void Document::AddName(const std::string& uri, const Location& location) {
  const auto known = named_.find(uri);
  if (known == named_.end() || (named_.count(uri) == 1 && known->second.json != location.json)) {
    named_.emplace(uri, location);
  }
}

absl::StatusOr<Location> Document::Named(const std::string& uri) const {
  const auto found = named_.find(uri);
  if (found == named_.end()) {
    return Invalid("points to no part of this schema, and remote schemas are not fetched");
  }
  if (named_.count(uri) > 1) return Invalid("uses an id or anchor that several subschemas have");
  return found->second;
}

absl::StatusOr<Location> Document::FollowPointer(Location location,
                                                 std::string_view pointer) const {
  const std::string decoded = PercentDecode(pointer);
  for (std::string_view rest = decoded; !rest.empty();) {
    const std::string_view token = rest.substr(1, rest.find('/', 1) - 1);
    rest.remove_prefix(1 + token.size());
    const std::string key = KeyOfToken(token);
    const Json* child = ChildOf(*location.json, key);
    if (child == nullptr) return Invalid("points to no part of this schema");
    location = Child(location, key, *child);
  }
  return location;
}

}  // namespace cistern::pieces
