#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "common/stable_hash.h"

namespace cistern {

// A set of JSON's types.
using JsonTypes = uint8_t;
inline constexpr JsonTypes kNullType = 1;
inline constexpr JsonTypes kBooleanType = 2;
inline constexpr JsonTypes kIntegerType = 4;
inline constexpr JsonTypes kFractionType = 8;
inline constexpr JsonTypes kStringType = 16;
inline constexpr JsonTypes kArrayType = 32;
inline constexpr JsonTypes kObjectType = 64;
inline constexpr JsonTypes kAnyType = 127;

// The types of the value that begins with this byte, in JSON or as Python prints it.
JsonTypes TypesBeginningWith(char byte);

// What each tool's schema says of its parameters' types. The XML style needs that, as it writes the
// string "1" and the number 1 alike. Keys are kept as hashes, so that a parser need not hold one.
class ParameterTypes {
 public:
  // What the key of a tool's parameter is added to.
  static StableHash HashFor(std::string_view tool) { return StableHash().Add(tool).Add("="); }

  // The most heap that Add takes for a moment, beyond a copy of one of the schema's strings.
  static constexpr int64_t kWorkingBytes = 256 * 1024;

  // A schema that makes no sense says nothing.
  void Add(std::string_view tool, std::string_view schema);

  // Call it once, after the last Add and before Find.
  void Seal();

  JsonTypes Find(StableHash key) const;

  int64_t memory_bytes() const { return types_.capacity() * sizeof(types_[0]); }

 private:
  std::vector<std::pair<uint64_t, JsonTypes>> types_;  // Leaves out those that may be anything.
};

}  // namespace cistern
