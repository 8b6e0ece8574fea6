#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "scheduler/api/caller.h"
#include "scheduler/engine/request/key_id.h"

namespace cistern {

// What a route or an RPC needs of its caller.
enum class Privilege : uint8_t {
  kNone,     // A probe.
  kUse,      // Uses the model, or asks about it.
  kInspect,  // Reads the server's state.
  kControl,  // Changes it, for every client.
};

// Who may do what, over gRPC and HTTP alike. It keeps only digests of the keys. Thread-safe.
class AccessPolicy {
 public:
  struct Options {
    std::vector<std::string> api_keys;  // If empty, anyone may use the model.
    // If empty, whoever may use the model may also inspect the server, and may control it over a
    // direct connection if `host` is loopback.
    std::vector<std::string> admin_keys;
    std::string host = "127.0.0.1";  // The address that the server listens on.
    bool needs_certificate = false;  // Whether every caller but a probe needs a client certificate.
  };

  // Refuses a key that is in both lists.
  static absl::StatusOr<AccessPolicy> Create(const Options& options);

  // The id of the caller's key or certificate; or UNAUTHENTICATED, or PERMISSION_DENIED. The time
  // taken does not depend on which key matches, or on how nearly.
  absl::StatusOr<KeyId> Check(Privilege needed, const Caller& caller) const;

  // Whether the caller shows any of the keys.
  bool HasValidKey(const Caller& caller) const;

  const std::string& host() const { return host_; }

 private:
  AccessPolicy() = default;

  KeyId KeyOf(const Caller& caller) const;
  KeyId Find(std::string_view key) const;
  KeyId IdOf(const Digest& certificate) const;
  absl::Status CheckControlWithoutAdminKeys(const Caller& caller, KeyId key) const;

  std::vector<Digest> digests_;  // The API keys', then the admin keys'. KeyId(1) is the first.
  size_t num_api_keys_ = 0;
  std::string host_;
  bool on_loopback_ = false;
  bool needs_certificate_ = false;
  // Salts the ids of certificates, so that nobody can search for one that has another's id.
  Digest secret_{};
};

}  // namespace cistern
