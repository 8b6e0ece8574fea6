// The few system calls that both servers make on a connection, with or without TLS. None blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "scheduler/api/security.h"
#include "scheduler/api/tcp.h"

struct ssl_st;

namespace cistern {

// A client's connection. Every byte passes through here.
class Socket {
 public:
  enum class Handshake : uint8_t { kDone, kWantsToRead, kWantsToWrite, kFailed };

  Socket(Descriptor descriptor, const Security& security);

  int descriptor() const { return descriptor_.get(); }
  const Descriptor& tcp() const { return descriptor_; }
  ssl_st* tls() const { return tls_.get(); }

  // To be repeated until it is done, before anything else. Without TLS it is done at once.
  Handshake ShakeHands();

  // The digest of the client's certificate. One that the clients' authority did not sign fails the
  // handshake.
  std::optional<Digest> client_certificate() const;

  // These return the bytes moved, which is 0 if none can be now, or nothing if the client has gone.
  // After a write of 0 bytes, the next write must start with the same bytes.
  std::optional<size_t> Read(std::span<char> buffer);
  std::optional<size_t> Write(std::string_view bytes);

  // Whether a Read would give bytes that the descriptor no longer shows.
  bool has_buffered_input() const;

  // Whether a Read would give any.
  bool has_input() const;

  // Throws some input away. False if the client has gone.
  bool Skip();

  // False if it must be repeated once the socket is writable.
  bool FinishWriting();

  // Whether the client has acknowledged all that was written.
  bool delivered() const { return IsDelivered(descriptor_); }

  // Both counts include TLS's own bytes. Bytes are taken once they have reached the client's kernel
  // or, for a client on this machine whose socket can be seen, the client's program.
  int64_t written_bytes() const;
  int64_t TakenBytes() const;

  // Makes closing reset the connection, so that the kernel drops what is still unsent.
  void DiscardOnClose();

 private:
  struct FreeTls {
    void operator()(ssl_st* tls) const;
  };

  std::optional<size_t> TlsBytesMoved(int result);

  Descriptor descriptor_;
  SendGate gate_;
  bool uses_tls_;
  int64_t clear_bytes_written_ = 0;
  std::unique_ptr<ssl_st, FreeTls> tls_;
};

// Sets up the TLS context, if there is one. Call it before any Socket is made.
void ConfigureTls(const Security& security);

absl::StatusOr<Descriptor> ListenForHttp(const std::string& host, int port);

}  // namespace cistern
