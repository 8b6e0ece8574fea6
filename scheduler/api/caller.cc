#include "scheduler/api/caller.h"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>

#include "scheduler/api/local_peer.h"
#include "scheduler/api/tcp.h"

namespace cistern {
namespace {

constexpr auto kProxyHeaders =
    std::to_array<std::string_view>({"forwarded", "via", "x-real-ip", "x-client-ip",
                                     "true-client-ip", "cf-connecting-ip", "cdn-loop", "x-scheme"});
constexpr auto kProxyHeaderPrefixes =
    std::to_array<std::string_view>({"x-forwarded", "x-original-", "x-envoy-", "tailscale-"});

constexpr auto kPrivateSuffixes = std::to_array<std::string_view>(
    {".localhost", ".localdomain", ".local", ".internal", ".home.arpa", ".svc"});

std::string Lowered(std::string_view text) {
  return absl::AsciiStrToLower({text.data(), text.size()});
}

// A name with no dot may be this machine's, as /etc/hosts gives loopback several such names.
bool MayNameThisMachine(const std::string& name) {
  if (IsIpAddress(name)) return IsLoopback(name) || name == "0.0.0.0" || name == "::";
  return name.find('.') == std::string::npos || name.ends_with(".localhost") ||
         name == "localhost.localdomain";
}

// The ids that distributions and systemd keep for services, such as www-data and nobody.
bool IsServiceAccount(uid_t user) {
  return (user > 0 && user < 1000) || (user > 60'000 && user < 65'536);
}

}  // namespace

Digest DigestOf(std::string_view bytes) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

bool IsProxyHeader(std::string_view name) {
  return std::ranges::count(kProxyHeaders, name) > 0 ||
         std::ranges::any_of(kProxyHeaderPrefixes,
                             [&](std::string_view prefix) { return name.starts_with(prefix); });
}

std::string HostNameOf(std::string_view host) {
  if (host.starts_with('[')) return Lowered(host.substr(1, host.find(']') - 1));
  host = host.substr(0, host.find(':'));
  if (host.ends_with('.')) host.remove_suffix(1);
  return Lowered(host);
}

bool IsIpAddress(const std::string& name) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

bool IsPrivateName(std::string_view name) {
  return name.find('.') == std::string_view::npos ||
         std::ranges::any_of(kPrivateSuffixes,
                             [&](std::string_view suffix) { return name.ends_with(suffix); });
}

std::optional<std::string_view> WhyNotDirect(const Caller& caller, std::string_view listen_host) {
  if (caller.relayed) return "it has a proxy's header, or uses HTTP/1.0 as proxies do";
  const std::string name = HostNameOf(caller.host);
  if (!MayNameThisMachine(name) && name != HostNameOf(listen_host)) {
    return "it names another host than localhost";
  }
  // A proxy can be set up to leave no trace in a request, but it usually has its own account.
  const std::optional<LocalPeer> peer =
      caller.connection != nullptr ? FindLocalPeer(*caller.connection) : std::nullopt;
  if (peer && peer->user != geteuid() && IsServiceAccount(peer->user)) {
    return "it comes from another service's account, as a proxy's does";
  }
  return std::nullopt;
}

}  // namespace cistern
