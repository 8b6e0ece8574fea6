#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "common/status.h"
#include "grammar/pieces/schema/schema.h"

namespace cistern::pieces {

enum class Draft : uint8_t { k3, k4, k6, k7, k2019, k2020 };

// The draft that a `$schema` names. Validators take any other for the latest.
Draft DraftOf(std::string_view uri);

// A value in the document.
struct Location {
  const Json* json;
  std::string path;
  const Json* resource;  // The nearest schema around it that has an id, or else the root.
};

// The JSON of a schema, and what its references point to. Nothing is ever fetched.
class Document {
 public:
  // Whole numbers such as 2.0 become integers, as JSON Schema compares numbers by value.
  static absl::StatusOr<Document> Parse(std::string_view text);

  Document(Document&&) noexcept;
  ~Document();

  // Subschemas may name other drafts than the root does, and validators differ on which then holds.
  Draft oldest_draft() const { return oldest_draft_; }
  Draft newest_draft() const { return newest_draft_; }

  Location root() const { return {root_.get(), "#", root_.get()}; }

  // `child` is the member or item of `parent` that `key` names.
  Location Child(const Location& parent, std::string_view key, const Json& child) const;

  // An error continues a sentence about the `$ref`.
  absl::StatusOr<Location> Resolve(const Location& from, std::string_view reference) const;

 private:
  explicit Document(Json root);

  void IndexIds(Location location);
  void AddName(const std::string& uri, const Location& location);
  absl::StatusOr<Location> Named(const std::string& uri) const;
  absl::StatusOr<Location> FollowPointer(Location location, std::string_view pointer) const;

  std::unique_ptr<Json> root_;
  Draft draft_ = Draft::k2020;  // The root's.
  Draft oldest_draft_ = Draft::k2020;
  Draft newest_draft_ = Draft::k2020;
  bool has_inner_ids_ = false;
  std::map<const Json*, std::string> uri_of_resource_;
  std::multimap<std::string, Location> named_;  // By id, or by id#anchor.
};

}  // namespace cistern::pieces
