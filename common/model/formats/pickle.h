// Reads a Python pickle as inert data. Where Python would import a name or call it, this only
// records that the pickle asked for it.
#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

struct PickleValue {
  enum class Kind : uint8_t {
    kOther,       // None, or a number that is not an integer of 64 bits.
    kInteger,     // Or a boolean.
    kString,      // Or bytes.
    kSequence,    // A tuple or a list.
    kDict,        // `items` has keys and values in turn. An OrderedDict is one.
    kGlobal,      // `items` has the strings that name a module, and something in it.
    kCall,        // `items` has a kGlobal, and the kSequence of its arguments.
    kPersistent,  // `items` has an id, which stands for something outside the pickle.
  };

  bool IsGlobal(std::string_view module, std::string_view name) const {
    return kind == Kind::kGlobal && items[0]->text == module && items[1]->text == name;
  }

  Kind kind = Kind::kOther;
  int64_t number = 0;
  std::string_view text;
  std::vector<const PickleValue*> items;  // May be shared, and may form cycles.
};

// Owns a pickle's values. Their text is in the bytes that it was parsed from.
class Pickle {
 public:
  // Knows the opcodes that protocols 2 to 5 use for the kinds above, and refuses the others.
  static absl::StatusOr<Pickle> Parse(std::string_view bytes);

  Pickle(Pickle&&) = default;
  Pickle& operator=(Pickle&&) = default;

  const PickleValue& root() const { return *root_; }

 private:
  class Machine;

  Pickle() = default;

  std::deque<PickleValue> values_;
  const PickleValue* root_ = nullptr;
};

}  // namespace cistern
