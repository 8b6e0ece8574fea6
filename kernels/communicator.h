#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/status.h"
#include "common/step.h"

namespace cistern {

inline absl::Status PeerLost(std::string_view reason) {
  return absl::UnavailableError(fmt::format("another rank is out of reach: {}", reason));
}

// One rank's connections to the others. To connect, each rank makes an offer, such as its
// addresses, and the scheduler passes the offers to every rank.
//
// Trouble with a peer is UNAVAILABLE. Every collective then fails, until the next Offer and
// Connect. Only Interrupt is thread-safe.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  // Drops any connections, and returns what the other ranks need in order to make new ones.
  virtual absl::StatusOr<std::string> Offer(const Membership& membership) = 0;

  // Takes every rank's offer, in rank order, and waits for the others to do the same.
  virtual absl::Status Connect(std::span<const std::string> offers) = 0;

  // Makes any wait for a peer fail soon, now and until the next Offer.
  virtual void Interrupt() = 0;

  // `parts` is in the back end's memory, and has an equal part for each rank. Sends this rank's
  // part and receives the others, in order with the back end's ops.
  virtual absl::Status AllGather(std::span<std::byte> parts) = 0;
};

}  // namespace cistern
