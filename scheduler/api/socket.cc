#include "scheduler/api/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "common/units.h"
#include "scheduler/api/local_peer.h"

namespace cistern {
namespace {

// If the kernel held more unsent bytes than this, a reader that has stopped would go unnoticed.
constexpr int kKernelUnsentBytes = 16 * kKiB;

constexpr size_t kSkipBytes = 64 * kKiB;

// These two size the buffers that OpenSSL keeps for a connection.
constexpr int kMaxSentRecordBytes = 4 * kKiB;
constexpr int kMaxClientChainBytes = 16 * kKiB;

std::optional<size_t> BytesMoved(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

// Returns the error of the call that has just failed, and clears the thread's queue of errors,
// which would otherwise mislead the next call.
int TakeError(const SSL* tls, int result) {
  const int error = SSL_get_error(tls, result);
  ERR_clear_error();
  return error;
}

}  // namespace

void ConfigureTls(const Security& security) {
  if (!security.uses_tls()) return;
  SSL_CTX* const context = security.tls.context.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20");  // For TLS 1.2.
  // A connection keeps its buffers, so that it allocates nothing once it is established.
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                SSL_MODE_NO_AUTO_CHAIN);
  SSL_CTX_set_max_send_fragment(context, kMaxSentRecordBytes);
  SSL_CTX_set_max_cert_list(context, kMaxClientChainBytes);

  // No session outlives its connection, and none has a second handshake.
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);

  // Probes have no certificate, so the handshake allows that and each route checks for one.
  if (security.wants_client_certificates()) SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
}

void Socket::FreeTls::operator()(SSL* tls) const { SSL_free(tls); }

Socket::Socket(Descriptor descriptor, const Security& security)
    : descriptor_(std::move(descriptor)), uses_tls_(security.uses_tls()) {
  if (!uses_tls_) return;
  tls_.reset(SSL_new(security.tls.context.get()));
  if (tls_ && SSL_set_fd(tls_.get(), descriptor_.get()) != 1) tls_.reset();
}

Socket::Handshake Socket::ShakeHands() {
  if (!tls_) return uses_tls_ ? Handshake::kFailed : Handshake::kDone;
  const int result = SSL_accept(tls_.get());
  if (result == 1) return Handshake::kDone;
  const int error = TakeError(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ) return Handshake::kWantsToRead;
  return error == SSL_ERROR_WANT_WRITE ? Handshake::kWantsToWrite : Handshake::kFailed;
}

std::optional<Digest> Socket::client_certificate() const {
  const X509* const certificate = tls_ ? SSL_get0_peer_certificate(tls_.get()) : nullptr;
  if (certificate == nullptr || SSL_get_verify_result(tls_.get()) != X509_V_OK) return std::nullopt;
  // X509_digest would allocate from OpenSSL's heap, which may be full.
  const int size = i2d_X509(certificate, nullptr);
  if (size <= 0) return std::nullopt;
  std::string der(size, '\0');
  auto* end = reinterpret_cast<unsigned char*>(der.data());
  if (i2d_X509(certificate, &end) != size) return std::nullopt;
  return DigestOf(der);
}

std::optional<size_t> Socket::Read(std::span<char> buffer) {
  if (!tls_) return BytesMoved(recv(descriptor(), buffer.data(), buffer.size(), 0));
  return TlsBytesMoved(SSL_read(tls_.get(), buffer.data(), static_cast<int>(buffer.size())));
}

std::optional<size_t> Socket::Write(std::string_view bytes) {
  bytes = bytes.substr(0, gate_.Allow(descriptor_, bytes.size()));
  if (bytes.empty()) return 0;
  if (tls_) {
    return TlsBytesMoved(SSL_write(tls_.get(), bytes.data(), static_cast<int>(bytes.size())));
  }
  const std::optional<size_t> size =
      BytesMoved(send(descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
  clear_bytes_written_ += static_cast<int64_t>(size.value_or(0));
  return size;
}

std::optional<size_t> Socket::TlsBytesMoved(int result) {
  if (result > 0) return result;
  const int error = TakeError(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  return std::nullopt;
}

bool Socket::has_buffered_input() const { return tls_ && SSL_pending(tls_.get()) > 0; }

bool Socket::has_input() const {
  int unread_bytes = 0;
  ioctl(descriptor(), SIOCINQ, &unread_bytes);
  return unread_bytes > 0 || has_buffered_input();
}

bool Socket::Skip() {
  return BytesMoved(recv(descriptor(), nullptr, kSkipBytes, MSG_TRUNC)).has_value();
}

bool Socket::FinishWriting() {
  if (tls_ && SSL_is_init_finished(tls_.get())) {
    const int result = SSL_shutdown(tls_.get());
    if (result < 0 && TakeError(tls_.get(), result) == SSL_ERROR_WANT_WRITE) return false;
  }
  shutdown(descriptor(), SHUT_WR);
  return true;
}

int64_t Socket::written_bytes() const {
  if (!tls_) return clear_bytes_written_;
  return static_cast<int64_t>(BIO_number_written(SSL_get_wbio(tls_.get())));
}

int64_t Socket::TakenBytes() const {
  int unacknowledged_bytes = 0;
  ioctl(descriptor(), SIOCOUTQ, &unacknowledged_bytes);
  const std::optional<LocalPeer> peer = FindLocalPeer(descriptor_);
  return written_bytes() - unacknowledged_bytes - (peer ? peer->unread_bytes : 0);
}

void Socket::DiscardOnClose() {
  SetOption(descriptor_, SOL_SOCKET, SO_LINGER, linger{.l_onoff = 1, .l_linger = 0});
}

absl::StatusOr<Descriptor> ListenForHttp(const std::string& host, int port) {
  ASSIGN_OR_RETURN(Descriptor listener, Listen("HTTP", host, port));
  SetOption(listener, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kKernelUnsentBytes);
  return listener;
}

}  // namespace cistern
