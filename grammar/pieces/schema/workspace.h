#pragma once

#include <deque>
#include <map>

#include "grammar/pieces/schema/schema.h"

namespace cistern::pieces {

// A keyword in the client's schema.
struct Place {
  std::string path;
  std::string keyword;  // Empty for the subschema as a whole.

  auto operator<=>(const Place&) const = default;
};

struct Refusal {
  Place place;
  std::string problem;  // Continues a sentence whose subject is the place.
};

// What one attempt to translate a schema has made, and whether it has failed. The first refusal
// exhausts the effort, so the stages need no error paths: they run out, and their result is unused.
class Workspace {
 public:
  explicit Workspace(bool strict) : strict_(strict) {}

  Effort& effort() { return effort_; }
  const std::optional<Refusal>& refusal() const { return refusal_; }

  void Refuse(Place place, std::string problem) {
    if (!refusal_) refusal_ = {std::move(place), std::move(problem)};
    effort_.Exhaust();
  }

  // For a keyword that the caller can go on without, which it may unless the piece is strict.
  void RefuseIfStrict(Place place, std::string problem) {
    if (strict_) Refuse(std::move(place), std::move(problem));
  }

  // Called after costly work, to name what it was for.
  void BlameIfExhausted(const std::string& path, std::string_view keyword) {
    if (effort_.exhausted())
      Refuse({path, std::string(keyword)}, "is too large or complex to enforce");
  }

  // Accepts everything, until the caller adds keywords. It lives as long as the workspace.
  Schema& NewSchema(const std::string& path) {
    constexpr int kStepsPerSchema = 400;
    effort_.Spend(kStepsPerSchema + path.size() / 2);
    return schemas_.emplace_back(Schema{.path = path});
  }

  const Pattern* Keep(Pattern pattern) { return &patterns_.emplace_back(std::move(pattern)); }

  // Always the same for the same schema, so that recursive schemas lead to finitely many.
  const Schema* Not(const Schema* schema) {
    const auto [entry, is_new] = negations_.try_emplace(schema);
    if (is_new) {
      entry->second = &NewSchema(schema->path);
      entry->second->negated = schema;
    }
    return entry->second;
  }

  const Schema* never() const { return &never_; }

 private:
  bool strict_;
  Effort effort_;
  std::optional<Refusal> refusal_;
  std::deque<Schema> schemas_;
  std::deque<Pattern> patterns_;
  std::map<const Schema*, Schema*> negations_;
  Schema never_{.types = 0};
};

}  // namespace cistern::pieces
