#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "scheduler/engine/key_id.h"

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
    std::vector<std::string> api_keys;    // With none, anyone may use the model.
    std::vector<std::string> admin_keys;  // With none, whoever may use it may also inspect it...
    bool on_loopback = true;              // ...and control it, but only if this is so.
  };

  // Refuses a key that is in both lists.
  static absl::StatusOr<AccessPolicy> Create(const Options& options);

  // The caller's key, given the value of its Authorization header; or UNAUTHENTICATED, or
  // PERMISSION_DENIED. The time taken does not depend on which key matches, or on how nearly.
  absl::StatusOr<KeyId> Check(Privilege needed, std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  AccessPolicy() = default;

  static Digest DigestOf(std::string_view key);
  KeyId Find(std::string_view key) const;

  std::vector<Digest> digests_;  // The API keys', then the admin keys'. KeyId(1) is the first.
  size_t num_api_keys_ = 0;
  bool on_loopback_ = false;
};

}  // namespace cistern
