#pragma once

#include <memory>
#include <span>
#include <utility>

#include "kernels/cpu/gloo_communicator.h"
#include "kernels/peers.h"

namespace cistern::cpu {

// Lets ops gather data from the other ranks. After a failure, ops continue with whatever the buffer
// holds, so gathered data must never be used as an index unless `ok()`.
class Exchange {
 public:
  explicit Exchange(const Peers& peers)
      : peers_(peers),
        communicator_(peers.alone() ? nullptr : MakeGlooCommunicator(peers.rank, peers.num_ranks)) {
  }

  const Peers& peers() const { return peers_; }
  Communicator* communicator() const { return communicator_.get(); }

  // Sends Peers::OwnPart(count), and returns every rank's.
  template <typename T>
  std::span<const T> Gather(size_t count) {
    const std::span<T> parts = peers_.Parts<T>(count);
    if (ok()) status_ = communicator_->AllGather(std::as_writable_bytes(parts));
    return parts;
  }

  bool ok() const { return status_.ok(); }
  absl::Status TakeStatus() { return std::exchange(status_, absl::OkStatus()); }

 private:
  Peers peers_;
  std::unique_ptr<Communicator> communicator_;
  absl::Status status_;
};

}  // namespace cistern::cpu
