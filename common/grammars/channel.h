#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/grammars/wire.h"
#include "common/os/descriptor.h"
#include "common/status.h"

namespace cistern {

// Two connected sockets, which no program inherits unless it is given them.
absl::StatusOr<std::pair<Descriptor, Descriptor>> MakeSocketPair();

// Sends and receives whole messages on a stream socket. Only Wait blocks. Not thread-safe.
class Channel {
 public:
  Channel(Descriptor socket, size_t max_message_bytes)
      : socket_(std::move(socket)), max_message_bytes_(max_message_bytes) {}

  // Queues the message for Flush.
  template <typename Message>
  void Send(const Message& message) {
    const auto size = static_cast<uint32_t>(wire::SizeOf(message));
    const auto append = [&](std::string_view bytes) { outgoing_.append(bytes); };
    outgoing_.reserve(outgoing_.size() + sizeof(size) + size);
    wire::Write(size, append);
    wire::Write(message, append);
  }

  // Writes as much as the socket takes now.
  void Flush();

  // The next message, if all of it has arrived.
  template <typename Message>
  std::optional<Message> Receive() {
    const std::optional<std::string> bytes = ReceiveBytes();
    if (!bytes) return std::nullopt;
    std::optional<Message> message = wire::Decode<Message>(*bytes);
    if (!message) ended_ = true;
    return message;
  }

  // Whether Receive has found that the peer is gone, or has sent what is not a message.
  bool ended() const { return ended_; }

  size_t unsent_bytes() const { return outgoing_.size() - num_sent_; }

  // What to poll for, so that Flush or Receive can do more.
  pollfd interest() const;

  // Waits for that, and then flushes. Returns false at once if the channel has ended.
  bool Wait();

 private:
  std::optional<std::string> ReceiveBytes();

  // Reads into `incoming_`, and returns whether that is full.
  bool Fill();

  Descriptor socket_;
  size_t max_message_bytes_;
  bool ended_ = false;

  std::string outgoing_;
  size_t num_sent_ = 0;

  // A message's size and the message itself take turns here.
  std::string incoming_ = std::string(sizeof(uint32_t), '\0');
  size_t num_received_ = 0;
  bool has_size_ = false;
};

}  // namespace cistern
