#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "scheduler/api/grpc/grpc_memory.h"

namespace cistern::grpc_api {

using Clock = std::chrono::steady_clock;

// What a client has sent on one call. The connection's FrameFilter fills it, and the call's
// MessageReader empties it. Either may outlive the other.
struct Upload {
  std::string bytes;  // Messages with their prefixes, from the first that has not been taken.
  int64_t header_bytes = 0;  // The size of the call's headers on the wire.
  bool ended = false;
  bool cancelled = false;
  int64_t reply_bytes_taken = 0;  // How much of the call's reply the connection has taken so far.

  // How much more HTTP/2's flow control lets the client send. It is negative after a client has
  // sent more before it knew our settings, and `overdraft` then keeps the excess counted.
  int64_t window_bytes = kStreamWindowBytes;
  std::shared_ptr<void> overdraft;

  // When the client last sent anything on this call. Set only while the server is doing no work for
  // the call, which may therefore be closed for a new one.
  std::optional<Clock::time_point> idle_since;

  // The connection's uploads that have a large message to send. Only the first may wait for a
  // charge.
  std::shared_ptr<std::list<Upload*>> large_uploads;

  std::function<void()> on_change;           // Set while the call exists.
  std::function<void(int64_t)> send_window;  // Set while the stream is open.

  void Notify() const {
    if (on_change) on_change();
  }

  // Frees what has come, and has the rest dropped.
  void Cancel() {
    cancelled = true;
    std::string().swap(bytes);
    overdraft.reset();
  }

  // Unlike std::string::reserve, this never rounds up.
  void Reserve(size_t size) {
    if (size <= bytes.capacity()) return;
    std::string larger;
    larger.reserve(size);
    bytes = std::move(larger.append(bytes));
  }

  // Lets the client go on until `bytes` has this size.
  void AllowUpTo(int64_t size) {
    const int64_t missing = size - std::ssize(bytes) - window_bytes;
    if (missing <= 0) return;
    window_bytes += missing;
    if (window_bytes >= 0) overdraft.reset();
    if (send_window) send_window(missing);
  }
};

}  // namespace cistern::grpc_api
