// What a request shows of who sent it, over gRPC and HTTP alike.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "common/os/descriptor.h"

namespace cistern {

using Digest = std::array<unsigned char, 32>;

// SHA-256.
Digest DigestOf(std::string_view bytes);

struct Caller {
  std::string_view authorization;
  std::string_view api_key;  // The X-Api-Key header, in which Anthropic's clients send a key.

  // The Host header or the :authority. Empty under TLS, where the client has to use the name in the
  // server's certificate, wherever it is.
  std::string_view host;

  // The request shows a sign of a proxy, such as a header that IsProxyHeader knows.
  bool relayed = false;
  bool from_page = false;             // A browser sent it for a web page.
  std::optional<Digest> certificate;  // The digest of a client certificate that has been verified.
  const Descriptor* connection = nullptr;
};

// Whether proxies add a header of this name, and clients do not. `name` is in lower case.
bool IsProxyHeader(std::string_view name);

// Takes "NAME:PORT" or "[ADDRESS]:PORT", and returns the name or address alone, in lower case and
// with no final dot.
std::string HostNameOf(std::string_view host);

// These two take what HostNameOf gives. A private name is one that nobody can register in the
// public DNS, such as "gpubox", "llm.internal" or "app.localhost".
bool IsIpAddress(const std::string& name);
bool IsPrivateName(std::string_view name);

// For a server that listens on loopback under the name `listen_host`: why this caller may be
// passing on a request from another machine. Unset if nothing suggests so.
std::optional<std::string_view> WhyNotDirect(const Caller& caller, std::string_view listen_host);

}  // namespace cistern
