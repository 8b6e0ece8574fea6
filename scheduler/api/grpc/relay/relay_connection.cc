#include "scheduler/api/grpc/relay/relay_connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <utility>

#include "scheduler/api/tls_memory.h"

namespace cistern::grpc_api {
namespace {

// Clients reconnect by themselves.
constexpr std::chrono::minutes kMaxIdle(1);

// A read that could run into a frame that must wait is small, since what it brings is then held.
constexpr size_t kMinReadBytes = 2 * kKiB;
constexpr size_t kMaxReadBytes = 64 * kKiB;
constexpr int kReadsPerTurn = 8;

// The kernel doubles these. kRelayKernelBytes counts them.
constexpr int kToLibraryBufferBytes = 2 * kKiB;
constexpr int kFromLibraryBufferBytes = 8 * kKiB;

bool WouldBlock(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

// A slow reader's kernel still answers what it is sent, if only to say that its window is full.
bool HasVanished(const Descriptor& connection, std::chrono::milliseconds timeout) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(connection.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_retransmits > 0 && std::chrono::milliseconds(info.tcpi_last_ack_recv) >= timeout;
}

void DropSent(std::string& bytes, size_t size) {
  bytes.erase(0, size);
  bytes.shrink_to_fit();
}

}  // namespace

RelayConnection::RelayConnection(uint64_t id, Socket client, FrameFilter::Shared& shared,
                                 const ServingLimits& limits, const Serve& serve,
                                 std::function<void()> wake)
    : clock_(shared.clock),
      limits_(limits),
      serve_(serve),
      wake_(std::move(wake)),
      client_(std::in_place, std::move(client), id, shared, wake_),
      accepted_(clock_.Now()),
      last_write_(accepted_),
      read_pace_(limits.stall_timeout) {}

RelayConnection::Wait RelayConnection::client_wait() const {
  if (!client_) return {};
  const bool reads =
      serving() ? client_->filter.started() && client_->unparsed.empty() && !library_is_full_
                : !client_is_full_;
  return {client_->socket.descriptor(), EPOLLRDHUP | (reads ? uint32_t{EPOLLIN} : 0) |
                                            (client_is_full_ ? uint32_t{EPOLLOUT} : 0)};
}

RelayConnection::Wait RelayConnection::library_wait() const {
  return {library_.get(),
          (client_is_full_ ? 0 : uint32_t{EPOLLIN}) | (library_is_full_ ? uint32_t{EPOLLOUT} : 0)};
}

void RelayConnection::Advance(uint32_t client_events, uint32_t library_events) {
  if (client_) {
    const bool hung_up = (client_events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    bool alive = !hung_up && (serving() || ShakeHands());
    if (alive && serving()) {
      alive = (library_events == 0 || ReadLibrary()) &&
              ReadClient((client_events & EPOLLIN) != 0) && FlushToClient() && !filter().failed();
    }
    if (!alive) Close();
  }
  if (!client_) AwaitLibrary();
}

void RelayConnection::OnTick(bool crowded) {
  if (!client_) return;
  const Clock::time_point now = clock_.Now();
  if (!filter().has_preface()) {
    if (now - accepted_ >= limits_.stall_timeout) Close();
  } else if (IsReaderStalled(now, crowded)) {
    Close();
  } else if (!filter().has_streams() && now - *filter().idle_since() >= kMaxIdle && delivered()) {
    SendAway();
  } else if (!client_->unparsed.empty()) {
    wake_();  // Another connection may have repaid its overdraft.
  }
}

void RelayConnection::SendAway() {
  filter().GoAway();
  if (serving()) FlushToClient();
  client_.reset();
  Close();
}

void RelayConnection::Close() {
  // The kernel would keep what is unsent, at the cgroup's cost, long after the socket has closed.
  if (client_ && !client_->socket.delivered()) client_->socket.DiscardOnClose();
  client_.reset();
  client_is_full_ = library_is_full_ = false;
  if (serving()) shutdown(library_.get(), SHUT_WR);
}

bool RelayConnection::delivered() {
  int unread_bytes = 0;
  if (serving()) ioctl(library_.get(), FIONREAD, &unread_bytes);
  return unread_bytes == 0 && filter().to_client().empty() && client_->socket.delivered();
}

// A call that was refused stays in the library until the refusal can be written. Its metadata may
// be as large as that of two calls.
int64_t RelayConnection::held_bytes() {
  const bool holds_call = client_is_full_ && filter().has_unadmitted();
  return static_cast<int64_t>(filter().held_bytes() + client_->unparsed.size()) +
         (holds_call ? 2 * kGrpcCallBytes : 0);
}

// Like ReadLibrary, ReadClient and FlushToClient, this returns false if the connection must close.
bool RelayConnection::ShakeHands() {
  const Socket::Handshake progress = client_->socket.ShakeHands();
  client_is_full_ = progress == Socket::Handshake::kWantsToWrite;
  if (progress != Socket::Handshake::kDone) {
    // What OpenSSL makes of a peer's certificates cannot be refused, but it need not be kept.
    return progress != Socket::Handshake::kFailed && !ThreadTlsHeapIsFull();
  }
  certificate_ = client_->socket.client_certificate();

  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return false;
  }
  library_ = Descriptor(ends[0]);
  SetOption(library_, SOL_SOCKET, SO_SNDBUF, kToLibraryBufferBytes);
  setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &kFromLibraryBufferBytes, sizeof(int));
  serve_(ends[1]);
  return true;
}

bool RelayConnection::ReadLibrary() {
  std::array<char, kSocketReadBytes> buffer;
  for (int count = 0; count < kReadsPerTurn; ++count) {
    if (!FlushToClient()) return false;
    if (client_is_full_) return true;
    const ssize_t size = recv(library_.get(), buffer.data(), buffer.size(), 0);
    if (WouldBlock(size)) return true;
    if (size <= 0) {
      // The library has ended the connection. The kernel delivers whatever it wrote last.
      client_.reset();
      return false;
    }
    filter().FromLibrary({buffer.data(), static_cast<size_t>(size)});
    if (size < std::ssize(buffer)) return true;
  }
  return true;
}

bool RelayConnection::ReadClient(bool readable) {
  std::array<char, kMaxReadBytes> buffer;
  std::string& unparsed = client_->unparsed;
  std::string_view input = unparsed;
  for (int count = 0;; ++count) {
    if (FlushToLibrary()) filter().FromClient(input);
    if (filter().failed()) break;
    if (!FlushToLibrary() || !input.empty() || !filter().started()) break;
    if (!readable && !client_->socket.has_buffered_input()) break;
    if (count == kReadsPerTurn) {
      if (client_->socket.has_buffered_input()) wake_();
      break;
    }
    const size_t wanted = std::min(filter().message_bytes_due() + kMinReadBytes, kMaxReadBytes);
    const std::optional<size_t> size = client_->socket.Read(std::span(buffer).first(wanted));
    if (!size) return false;
    if (*size == 0) break;
    input = {buffer.data(), *size};
    if (*size < wanted) readable = false;  // If there is more, epoll will say so.
  }
  std::string(input).swap(unparsed);
  return true;
}

bool RelayConnection::FlushToClient() {
  while (true) {
    std::string& unsent = filter().to_client();
    client_is_full_ = !unsent.empty();
    if (unsent.empty()) return true;
    const std::optional<size_t> size = client_->socket.Write(unsent);
    if (size.value_or(0) == 0) return size.has_value();
    DropSent(unsent, *size);
    last_write_ = clock_.Now();
  }
}

// True if nothing is left to send. Should the library have closed its side, ReadLibrary finds out.
bool RelayConnection::FlushToLibrary() {
  std::string& unsent = filter().to_library();
  if (!unsent.empty()) {
    const ssize_t size = send(library_.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (!WouldBlock(size)) DropSent(unsent, size < 0 ? unsent.size() : size);
  }
  library_is_full_ = !unsent.empty();
  return unsent.empty();
}

bool RelayConnection::IsReaderStalled(Clock::time_point now, bool crowded) {
  const Clock::duration period =
      std::min<Clock::duration>(limits_.stall_timeout / 4, std::chrono::seconds(1));
  if (now < std::max(last_write_ + period, next_pace_check_)) return false;
  next_pace_check_ = now + period;
  if (client_->socket.delivered()) return false;
  const std::chrono::milliseconds timeout = limits_.stall_timeout;
  if (now - last_write_ >= timeout && HasVanished(tcp(), timeout)) return true;
  read_pace_.Note(client_->socket.TakenBytes(), now);
  return read_pace_.HasStalled(last_write_, now, crowded);
}

// The connection counts until the library has let go of it too.
void RelayConnection::AwaitLibrary() {
  if (!serving()) return;
  std::array<char, kMaxReadBytes> dropped;
  const ssize_t size = recv(library_.get(), dropped.data(), dropped.size(), 0);
  if (size <= 0 && !WouldBlock(size)) library_ = Descriptor();
}

}  // namespace cistern::grpc_api
