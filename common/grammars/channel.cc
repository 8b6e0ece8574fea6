#include "common/grammars/channel.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace cistern {

absl::StatusOr<std::pair<Descriptor, Descriptor>> MakeSocketPair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError(errno, "cannot make a socket pair");
  }
  return std::pair(Descriptor(ends[0]), Descriptor(ends[1]));
}

void Channel::Flush() {
  while (unsent_bytes() > 0) {
    const ssize_t sent =
        send(socket_.get(), &outgoing_[num_sent_], unsent_bytes(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EPIPE && errno != ECONNRESET) return;
    // Receive finds that the peer is gone, once it has read what the peer sent before.
    num_sent_ += sent < 0 ? unsent_bytes() : sent;
  }
  std::string().swap(outgoing_);
  num_sent_ = 0;
}

pollfd Channel::interest() const {
  return {socket_.get(), static_cast<int16_t>(unsent_bytes() > 0 ? POLLIN | POLLOUT : POLLIN), 0};
}

bool Channel::Wait() {
  if (ended_) return false;
  pollfd wanted = interest();
  poll(&wanted, 1, -1);
  Flush();
  return true;
}

std::optional<std::string> Channel::ReceiveBytes() {
  if (ended_ || !Fill()) return std::nullopt;
  if (!has_size_) {
    const size_t size = ByteReader(incoming_).Take<uint32_t>();
    ended_ = size > max_message_bytes_;
    if (ended_) return std::nullopt;
    incoming_.resize(size);
    num_received_ = 0;
    has_size_ = true;
    if (!Fill()) return std::nullopt;
  }
  num_received_ = 0;
  has_size_ = false;
  std::string message(sizeof(uint32_t), '\0');
  message.swap(incoming_);
  return message;
}

bool Channel::Fill() {
  while (num_received_ < incoming_.size()) {
    const ssize_t received = recv(socket_.get(), &incoming_[num_received_],
                                  incoming_.size() - num_received_, MSG_DONTWAIT);
    if (received <= 0) {
      ended_ = received == 0 || (errno != EAGAIN && errno != EINTR);
      return false;
    }
    num_received_ += received;
  }
  return true;
}

}  // namespace cistern
