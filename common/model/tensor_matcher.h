#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "common/model/families/family.h"
#include "common/model/formats/catalog.h"
#include "common/model/weight_table.h"
#include "common/status.h"

namespace cistern {

// What a checkpoint may call a tensor or a module, best first.
std::vector<std::string> SpellingsOf(const Family& family, const std::string& name);

// Finds each weight part's tensor in a checkpoint, and tracks which tensors no part has claimed.
class TensorMatcher {
 public:
  using Entry = decltype(Catalog::entries)::value_type;

  TensorMatcher(const Family& family, const Catalog& catalog)
      : family_(family), catalog_(catalog) {}

  // A fine-tune may train the head apart from the table, and leave config.json saying "tied".
  absl::StatusOr<bool> HasHeadOfItsOwn() const;

  // A tied table may be stored under the head's name, or under both.
  absl::Status Claim(const Weight& weight, bool is_tied, WeightPart& part);

  // A tensor that is needed and was not claimed means that config.json describes some other model.
  absl::Status CheckWhatIsLeft(std::vector<std::string>& notices) const;

  // Null if the checkpoint has it under none of its names.
  const Entry* Find(const std::string& name) const;
  const Entry* Take(const std::string& name);
  bool IsTaken(const std::string& name) const { return taken_.contains(Find(name)); }

  // Like Take, but its module does not become one of the model's.
  void Skip(const Entry& entry) { taken_.insert(&entry); }

  // The file and the tensor, for a message.
  std::string Describe(const Entry& entry) const;
  absl::Status RefuseMissing(const std::string& name) const;

 private:
  std::string HeadName() const;

  const Family& family_;
  const Catalog& catalog_;
  std::set<const Entry*> taken_;
  std::set<std::string, std::less<>> modules_;  // The top modules of all that was asked for.
};

// Plain parts of a matrix that differ in format are all widened to f32, as vectors always are.
StorageFormat CommonFormatOf(const Weight& weight);

}  // namespace cistern
