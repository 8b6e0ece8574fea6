// A connection starts with its sender's rank, and a message with its length.

#include "tests/gpusim/nccl/mesh.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

// Calls bind or connect.
bool AtAddress(decltype(&connect) call, int socket, const std::string& name, int rank) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  Cat(name, "/", rank).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

void Append(Mesh::Message& to, std::span<const std::byte> bytes) {
  to.insert(to.end(), bytes.begin(), bytes.end());
}

// The length of the first message, if all of it has arrived.
std::optional<size_t> WholeLength(const Mesh::Message& inbox) {
  size_t length = 0;
  if (inbox.size() < sizeof(length)) return std::nullopt;
  std::memcpy(&length, inbox.data(), sizeof(length));
  return inbox.size() - sizeof(length) >= length ? std::optional(length) : std::nullopt;
}

}  // namespace

Mesh::Mesh(std::string name, int rank, int num_ranks)
    : name_(std::move(name)), rank_(rank), listener_(NewSocket()), peers_(num_ranks) {
  if (!AtAddress(bind, listener_, name_, rank) || listen(listener_, num_ranks) != 0) {
    close(listener_);
    Fail(cudaErrorInvalidValue, "rank ", rank, " has joined this communicator twice");
  }
  for (Peer& peer : peers_) Append(peer.outbox, std::as_bytes(std::span(&rank_, 1)));
}

Mesh::~Mesh() {
  close(listener_);
  for (const int socket : strangers_) close(socket);
  for (const Peer& peer : peers_) {
    if (peer.to >= 0) close(peer.to);
    if (peer.from >= 0) close(peer.from);
  }
}

void Mesh::Send(std::span<const std::byte> message) {
  const size_t length = message.size();
  for (Peer& peer : peers_) {
    Append(peer.outbox, std::as_bytes(std::span(&length, 1)));
    Append(peer.outbox, message);
  }
}

std::optional<std::vector<Mesh::Message>> Mesh::Receive() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) Flush(rank);
  Accept();
  for (Peer& peer : peers_) Drain(peer);
  const auto is_done = [](const Peer& peer) {
    return peer.outbox.empty() && WholeLength(peer.inbox).has_value();
  };
  if (!std::ranges::all_of(peers_, is_done)) return std::nullopt;

  std::vector<Message> messages;
  for (Peer& peer : peers_) {
    const auto start = peer.inbox.begin() + sizeof(size_t);
    const auto end = start + static_cast<ptrdiff_t>(WholeLength(peer.inbox).value_or(0));
    messages.emplace_back(start, end);
    peer.inbox.erase(peer.inbox.begin(), end);
  }
  return messages;
}

void Mesh::Flush(int rank) {
  Peer& peer = peers_[rank];
  if (peer.to < 0) {
    peer.to = NewSocket();
    if (!AtAddress(connect, peer.to, name_, rank)) close(std::exchange(peer.to, -1));
  }
  if (peer.to < 0 || peer.outbox.empty()) return;
  const ssize_t sent = send(peer.to, peer.outbox.data(), peer.outbox.size(), MSG_NOSIGNAL);
  if (sent > 0) peer.outbox.erase(peer.outbox.begin(), peer.outbox.begin() + sent);
  if (sent < 0 && errno != EAGAIN) broken_ = true;
}

void Mesh::Accept() {
  const int accepted = accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted >= 0) strangers_.push_back(accepted);
  std::erase_if(strangers_, [this](int socket) {
    int rank = 0;
    if (recv(socket, &rank, sizeof(rank), 0) != sizeof(rank)) return false;
    if (rank >= std::ssize(peers_)) Fail(cudaErrorInvalidValue, "the ranks differ on their number");
    peers_[rank].from = socket;
    return true;
  });
}

void Mesh::Drain(Peer& peer) {
  std::array<std::byte, 1 << 16> buffer;
  while (peer.from >= 0 && !WholeLength(peer.inbox)) {
    const ssize_t count = recv(peer.from, buffer.data(), buffer.size(), 0);
    if (count <= 0) {
      broken_ = broken_ || count == 0 || errno != EAGAIN;
      return;
    }
    Append(peer.inbox, std::span(buffer).first(count));
  }
}

}  // namespace cistern::gpusim
