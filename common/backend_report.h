#pragma once

#include <compare>
#include <string>

namespace cistern {

// What a worker's back end says of itself, for the scheduler's log.
struct BackendReport {
  std::string description;  // The device and how it computes.
  std::string warning;      // Empty unless it runs worse than it should.
  // The memory that its libraries took, which varies from start to start. May be empty.
  std::string memory;

  friend auto operator<=>(const BackendReport&, const BackendReport&) = default;
};

}  // namespace cistern
