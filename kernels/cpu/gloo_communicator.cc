// Uses Gloo's transport but none of its algorithms, for two reasons. Sending a part straight to
// each peer takes one hop, where Gloo's ring takes one for each rank. And we can interrupt a wait
// only if we started it.
#include "kernels/cpu/gloo_communicator.h"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <csignal>
#include <cstdint>
#include <exception>
#include <mutex>
#include <vector>

namespace cistern::cpu {
namespace {

namespace transport = gloo::transport;

// Gloo reports errors by throwing.
template <typename Body>
absl::Status Catching(const Body& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    return PeerLost(error.what());
  }
}

class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(int rank, int num_ranks) : rank_(rank), num_ranks_(num_ranks) {
    for (int i = 0; i < num_ranks; ++i) {
      if (i != rank) peers_.push_back(i);
    }
  }

  // An offer is the address on which each peer is expected, in rank order.
  absl::StatusOr<std::string> Offer(const Membership& membership) override {
    Disconnect();
    const std::scoped_lock lock(mutex_);
    interrupted_ = false;
    std::string offer;
    RETURN_IF_ERROR(Catching([&] {
      const auto device = transport::tcp::CreateDevice(membership.host.c_str());
      std::shared_ptr<transport::Context> context = device->createContext(rank_, num_ranks_);
      context->setTimeout(membership.timeout);
      for (const int peer : peers_) {
        const std::vector<char> address = context->createPair(peer)->address().bytes();
        offer.append(address.begin(), address.end());
      }
      context_ = std::move(context);
      return absl::OkStatus();
    }));
    offer_bytes_ = offer.size();
    return offer;
  }

  absl::Status Connect(std::span<const std::string> offers) override {
    if (context_ == nullptr || connected_) return PeerLost("no offer is open");
    RETURN_IF_ERROR(OrDisconnect([&] {
      const size_t size = offer_bytes_ / peers_.size();
      for (const int peer : peers_) {
        if (offers[peer].size() != offer_bytes_) return Invalid("rank {}'s offer is cut", peer);
        const char* address = offers[peer].data() + (size * (rank_ < peer ? rank_ : rank_ - 1));
        context_->getPair(peer)->connect({address, address + size});
      }
      return absl::OkStatus();
    }));
    const std::scoped_lock lock(mutex_);
    connected_ = !interrupted_;
    return connected_ ? absl::OkStatus() : PeerLost("the epoch ended");
  }

  void Interrupt() override {
    const std::scoped_lock lock(mutex_);
    interrupted_ = true;
    if (buffer_ != nullptr) {
      buffer_->abortWaitRecv();
      buffer_->abortWaitSend();
    } else if (!connected_) {
      ClosePairs();  // Ends a wait in Connect.
    }
  }

  absl::Status AllGather(std::span<std::byte> parts) override {
    return OrDisconnect([&] {
      RETURN_IF_ERROR(Begin(parts));
      const size_t size = parts.size() / num_ranks_;
      for (const int peer : peers_) {
        buffer_->recv(peer, num_collectives_, peer * size, size);
        buffer_->send(peer, num_collectives_, rank_ * size, size);
      }
      ++num_collectives_;
      for (size_t i = 0; i < peers_.size(); ++i) {
        if (!buffer_->waitRecv() || !buffer_->waitSend()) return PeerLost("the epoch ended");
      }
      const std::scoped_lock lock(mutex_);
      buffer_.reset();
      return absl::OkStatus();
    });
  }

 private:
  absl::Status Begin(std::span<std::byte> parts) {
    const std::scoped_lock lock(mutex_);
    if (interrupted_ || !connected_) return PeerLost("the epoch ended");
    buffer_ = context_->createUnboundBuffer(parts.data(), parts.size());
    return absl::OkStatus();
  }

  // Closing the connections after a failure tells the ranks that are waiting for this one.
  template <typename Body>
  absl::Status OrDisconnect(const Body& body) {
    absl::Status status = Catching(body);
    if (!status.ok()) Disconnect();
    return status;
  }

  void Disconnect() {
    const std::scoped_lock lock(mutex_);
    ClosePairs();
    buffer_.reset();
    context_.reset();
    connected_ = false;
    num_collectives_ = 0;
  }

  void ClosePairs() {
    if (context_ == nullptr) return;
    for (const int peer : peers_) context_->getPair(peer)->close();
  }

  int rank_;
  int num_ranks_;
  std::vector<int> peers_;
  size_t offer_bytes_ = 0;
  uint64_t num_collectives_ = 0;

  // Held while changing the members below, because Interrupt reads them from another thread.
  std::mutex mutex_;
  bool interrupted_ = false;
  bool connected_ = false;
  std::shared_ptr<transport::Context> context_;
  std::unique_ptr<transport::UnboundBuffer> buffer_;  // During a collective.
};

}  // namespace

std::unique_ptr<Communicator> MakeGlooCommunicator(int rank, int num_ranks) {
  std::signal(SIGPIPE, SIG_IGN);
  return std::make_unique<GlooCommunicator>(rank, num_ranks);
}

}  // namespace cistern::cpu
