#pragma once

#include "grammar/pieces/schema/workspace.h"

namespace cistern::pieces {

// Whether schemas are applied in order to write values, or to prove that there is none. Writing may
// leave out valid values and must allow no others. For a proof it is the other way round.
enum class Purpose : uint8_t { kWrite, kProve };

// Values of one type, with a branch chosen from every union: those that meet the keywords of each
// part, apart from its combinations, which have been followed already.
struct Shape {
  // What a value must still be made to fail.
  struct Exclusion {
    const Schema* owner;
    const Union* group = nullptr;  // Its branches but `chosen`, or if null, the owner's `not`.
    const Schema* chosen = nullptr;
  };

  Types type;
  Conjunction parts;
  std::vector<Exclusion> exclusions;

  // What all the parts allow of one keyword, as in Merged(&Schema::length).
  template <typename Limits>
  Limits Merged(Limits Schema::* member) const {
    Limits merged;
    for (const Schema* part : parts) merged = merged & part->*member;
    return merged;
  }

  // The shape's values are among these, if it has any such list.
  std::optional<std::span<const Constant>> Candidates() const;

  // Of the properties that the parts list or require, in order.
  std::vector<std::string> Names() const;
  bool Mentions(const std::string& name) const;

  Conjunction Item(size_t index) const;
  Conjunction Property(const std::string& name, Purpose purpose, Workspace& workspace) const;

  // For writing a property that no part lists, and whose name matches the patterns in `matched`.
  Conjunction OtherProperty(std::span<const Pattern* const> matched) const;
};

using Shapes = std::vector<Shape>;

}  // namespace cistern::pieces
