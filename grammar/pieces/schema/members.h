// Which properties an object is written with.
#pragma once

#include "grammar/pieces/schema/shape_finder.h"
#include "grammar/pieces/text/text_rules.h"

namespace cistern::pieces {

struct Members {
  struct Named {
    std::string name;
    Conjunction value;
    bool required;
  };

  // Any number of properties whose names the model chooses.
  struct Other {
    Texts names;
    Conjunction value;
  };

  std::vector<Named> named;  // In the order that they are written, before all others.
  std::vector<Other> others;
  Counts counts;
};

// An object that lists properties gets others only if its schema asks for them.
Members MembersOf(const Shape& object, ShapeFinder& finder, Workspace& workspace);

Texts TextsOf(const Shape& string, Workspace& workspace);

}  // namespace cistern::pieces
