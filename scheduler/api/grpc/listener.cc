#include "scheduler/api/grpc/listener.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>
#include <vector>

namespace cistern::grpc_api {
namespace {

// Running out of descriptors leaves the port readable, so trying again at once would spin.
constexpr auto kAcceptRetry = std::chrono::milliseconds(20);

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;

  int port() const { return ntohs(any.sa_family == AF_INET ? v4.sin_port : v6.sin6_port); }
};

std::string PeerName(const Address& peer) {
  char text[INET6_ADDRSTRLEN] = "";
  if (peer.any.sa_family == AF_INET) {
    inet_ntop(AF_INET, &peer.v4.sin_addr, text, sizeof text);
  } else if (IN6_IS_ADDR_V4MAPPED(&peer.v6.sin6_addr)) {
    inet_ntop(AF_INET, &peer.v6.sin6_addr.s6_addr[12], text, sizeof text);
  } else {
    inet_ntop(AF_INET6, &peer.v6.sin6_addr, text, sizeof text);
  }
  return fmt::format("{}:{}", text, peer.port());
}

// gRPC writes "ipv4:10.0.0.1:80" or "ipv6:%5Bfe80::1%252%5D:80".
std::string PeerName(std::string_view uri) {
  uri.remove_prefix(uri.find(':') + 1);
  if (!uri.starts_with("%5B")) return std::string(uri);
  uri.remove_prefix(3);
  return fmt::format("{}:{}", uri.substr(0, uri.find('%')), uri.substr(uri.rfind(':') + 1));
}

}  // namespace

int64_t BytesRead(const Descriptor& connection) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(connection.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  int unread = 0;
  ioctl(connection.get(), FIONREAD, &unread);
  return static_cast<int64_t>(info.tcpi_bytes_received) - unread;
}

void Listener::Start(Serve serve) {
  thread_ = std::thread([this, serve = std::move(serve)] {
    pthread_setname_np(pthread_self(), "grpc-accept");
    Run(serve);
  });
}

void Listener::Stop() {
  shutdown(socket_.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<const Descriptor> Listener::Find(std::string_view peer_uri) const {
  const std::string name = PeerName(peer_uri);
  const std::scoped_lock lock(mutex_);
  const auto found = connections_.find(name);
  return found == connections_.end() ? nullptr : found->second;
}

bool Listener::AllDelivered() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(connections_,
                             [](const auto& entry) { return IsDelivered(*entry.second); });
}

void Listener::Run(const Serve& serve) {
  std::vector<pollfd> watched;
  while (true) {
    // With no events asked for, a connection reports only that it has been shut down.
    watched.assign(1, {.fd = socket_.get(), .events = POLLIN});
    for (const auto& [name, socket] : connections_) watched.push_back({.fd = socket->get()});
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched.front().revents & POLLHUP) return;
    {
      const std::scoped_lock lock(mutex_);
      auto connection = connections_.begin();
      for (size_t i = 1; i < watched.size(); ++i) {
        connection = watched[i].revents ? connections_.erase(connection) : std::next(connection);
      }
    }
    if (watched.front().revents & POLLIN) Accept(serve);
  }
}

void Listener::Accept(const Serve& serve) {
  Address peer{};
  socklen_t size = sizeof peer;
  const int descriptor = accept4(socket_.get(), &peer.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (descriptor < 0) {
    if (errno != EAGAIN && errno != ECONNABORTED) std::this_thread::sleep_for(kAcceptRetry);
    return;
  }
  auto socket = std::make_shared<const Descriptor>(descriptor);
  std::string name = PeerName(peer);
  if (std::ssize(connections_) >= limits_.max_grpc_connections || connections_.contains(name)) {
    return;
  }
  SizeBuffers(*socket, limits_, connections_.size());
  // gRPC cannot end even a cancelled call while its write to the socket is stuck.
  SetOption(*socket, IPPROTO_TCP, TCP_USER_TIMEOUT,
            static_cast<int>(limits_.stall_timeout.count()));
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return;
  {
    const std::scoped_lock lock(mutex_);
    connections_.emplace(std::move(name), std::move(socket));
  }
  serve(copy);
}

}  // namespace cistern::grpc_api
