#include "worker/service/token_gate.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/http2_frame.h"
#include "common/os/tcp_listener.h"
#include "common/rpc/worker_credentials.h"
#include "common/units.h"

namespace cistern {
namespace {

// Past this many connections, the oldest is closed.
constexpr size_t kMaxCallers = 256;

// The limit on what a connection sends up to the end of its first call's headers.
constexpr size_t kMaxOpeningBytes = 8 * kKiB;

constexpr std::chrono::milliseconds kDescriptorWait(10);

// A string as gRPC writes it in a header: its length, then its bytes (RFC 7541, section 5.2).
std::string HpackString(std::string_view text) {
  constexpr size_t kLong = 0x7f;
  if (text.size() < kLong) return static_cast<char>(text.size()) + std::string(text);
  std::string length(1, kLong);
  size_t rest = text.size() - kLong;
  for (; rest > kLong; rest >>= 7) length += static_cast<char>(rest | 0x80);
  return length + static_cast<char>(rest) + std::string(text);
}

struct FirstCall {
  uint32_t stream;
  std::string_view headers;
};

// Returns nothing until all of the call's headers have arrived.
std::optional<FirstCall> FindFirstCall(std::string_view opening) {
  if (!opening.starts_with(kClientPreface)) return std::nullopt;
  opening.remove_prefix(kClientPreface.size());
  for (FrameSplitter frame; frame.ReadHeader(opening) && frame.bytes_due() <= opening.size();
       frame.Skip(opening, frame.bytes_due())) {
    if (frame.header().type != FrameType::kHeaders) continue;
    return FirstCall{frame.header().stream, opening.substr(0, frame.bytes_due())};
  }
  return std::nullopt;
}

// All that is sent here fits in a new socket's buffer.
void Send(const Descriptor& socket, const FrameHeader& header, std::string_view payload) {
  std::string frame;
  AppendFrame(header, payload, frame);
  send(socket.get(), frame.data(), frame.size(), MSG_NOSIGNAL);
}

void Refuse(const Descriptor& socket, uint32_t stream) {
  std::string headers;
  for (const auto& [name, value] : {std::pair<std::string_view, std::string_view>(":status", "200"),
                                    {"content-type", "application/grpc"},
                                    {"grpc-status", "16"},
                                    {"grpc-message", kWrongToken}}) {
    headers += '\0' + HpackString(name) + HpackString(value);
  }
  // First, so that the client hangs up after this call. The client must be the one to hang up: if
  // gRPC reads the end of a connection together with a status, it reports UNAVAILABLE instead.
  Send(socket, {.type = FrameType::kGoAway}, ToBigEndian(stream) + ToBigEndian(0));
  Send(socket, {FrameType::kHeaders, kEndStreamFlag | kEndHeadersFlag, stream}, headers);
}

// The socket counts as readable only once it has that many bytes, or has ended.
void WakeAt(const Descriptor& socket, size_t num_bytes) {
  SetOption(socket, SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(num_bytes));
}

}  // namespace

TokenGate::TokenGate(Descriptor listener, std::string_view token, Admit admit)
    : listener_(std::move(listener)),
      encoded_token_(HpackString(token)),
      admit_(std::move(admit)),
      thread_([this] { Run(); }) {}

TokenGate::~TokenGate() { shutdown(listener_.get(), SHUT_RDWR); }

void TokenGate::Run() {
  while (true) {
    std::vector<pollfd> watched;
    watched.reserve(callers_.size() + 1);
    for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    const pollfd& listener = watched.emplace_back(listener_.get(), POLLIN, 0);
    poll(watched.data(), watched.size(), -1);
    if ((listener.revents & POLLHUP) != 0) return;

    for (size_t i = 0; i < callers_.size(); ++i) {
      if (watched[i].revents != 0) Examine(callers_[i]);
    }
    std::erase_if(callers_, [](const Caller& caller) { return !caller.socket.valid(); });
    if (listener.revents != 0) Accept();
  }
}

void TokenGate::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket.valid()) {
    Send(socket, {.type = FrameType::kSettings}, "");  // A client makes no call before this.
    if (callers_.size() == kMaxCallers) callers_.pop_front();
    callers_.push_back({.socket = std::move(socket)});
  } else if (errno == EMFILE && !callers_.empty()) {
    callers_.pop_front();
  } else {
    std::this_thread::sleep_for(kDescriptorWait);
  }
}

void TokenGate::Examine(Caller& caller) {
  // A refused caller is read until it hangs up: to close on unread bytes could lose the refusal.
  std::array<char, kMaxOpeningBytes> bytes{};
  const ssize_t size =
      recv(caller.socket.get(), bytes.data(), bytes.size(), caller.is_refused ? 0 : MSG_PEEK);
  if (size > 0 && caller.is_refused) return;
  if (std::cmp_less_equal(size, caller.bytes_seen)) {  // It has ended, or passed the limit.
    caller.socket = Descriptor();
    return;
  }
  const std::optional<FirstCall> call = FindFirstCall({bytes.data(), static_cast<size_t>(size)});
  caller.bytes_seen = call ? 0 : size;
  WakeAt(caller.socket, caller.bytes_seen + 1);
  if (!call) return;
  if (HasToken(call->headers)) {
    admit_(std::move(caller.socket));
  } else {
    Refuse(caller.socket, call->stream);
    caller.is_refused = true;
  }
}

// On a new connection, gRPC neither compresses this header nor refers to an earlier one.
bool TokenGate::HasToken(std::string_view headers) const {
  const std::string name = HpackString(kTokenHeader);
  const size_t at = headers.find(name);
  return at != std::string_view::npos &&
         IsToken(headers.substr(at + name.size(), encoded_token_.size()), encoded_token_);
}

}  // namespace cistern
