#include "scheduler/api/local_peer.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>

#include "common/os/tcp_listener.h"

namespace cistern {
namespace {

template <typename Payload>
struct NetlinkMessage {
  nlmsghdr header;
  Payload payload;
};

void CopyAddress(const SocketAddress& from, __be16& port, __be32* host) {
  if (from.any.sa_family == AF_INET) {
    port = from.v4.sin_port;
    std::memcpy(host, &from.v4.sin_addr, sizeof from.v4.sin_addr);
  } else {
    port = from.v6.sin6_port;
    std::memcpy(host, &from.v6.sin6_addr, sizeof from.v6.sin6_addr);
  }
}

}  // namespace

// Asks sock_diag(7) for the socket whose two addresses are ours, swapped.
std::optional<LocalPeer> FindLocalPeer(const Descriptor& connection) {
  SocketAddress ours{.v6 = {}};
  SocketAddress theirs{.v6 = {}};
  socklen_t size = sizeof(SocketAddress);
  if (getsockname(connection.get(), &ours.any, &size) != 0 ||
      getpeername(connection.get(), &theirs.any, &size) != 0) {
    return std::nullopt;
  }

  NetlinkMessage<inet_diag_req_v2> question{};
  question.header.nlmsg_len = sizeof question;
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  question.payload.sdiag_family = ours.any.sa_family;
  question.payload.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = question.payload.id;
  CopyAddress(theirs, id.idiag_sport, id.idiag_src);
  CopyAddress(ours, id.idiag_dport, id.idiag_dst);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  // The kernel has queued its answer by the time that send returns.
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  NetlinkMessage<inet_diag_msg> answer{};
  if (send(kernel.get(), &question, sizeof question, 0) < 0 ||
      recv(kernel.get(), &answer, sizeof answer, MSG_DONTWAIT) < 0 ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // Without such a socket, the kernel offers a listener on the same port.
  if (answer.payload.id.idiag_dport != id.idiag_dport) return std::nullopt;
  return LocalPeer{.user = answer.payload.idiag_uid, .unread_bytes = answer.payload.idiag_rqueue};
}

}  // namespace cistern
