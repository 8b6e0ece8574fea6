#include "scheduler/api/access.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>

#include <cstring>

#include "scheduler/api/tcp.h"

namespace cistern {
namespace {

// The KEY of "Bearer KEY", or else an empty string.
std::string_view KeyIn(std::string_view authorization) {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(value, kScheme)) return {};
  const absl::string_view key = absl::StripAsciiWhitespace(value.substr(kScheme.size()));
  return {key.data(), key.size()};
}

}  // namespace

absl::StatusOr<AccessPolicy> AccessPolicy::Create(const Options& options) {
  AccessPolicy policy;
  policy.host_ = options.host;
  policy.on_loopback_ = IsLoopback(options.host);
  policy.needs_certificate_ = options.needs_certificate;
  if (options.needs_certificate && RAND_bytes(policy.secret_.data(), sizeof(Digest)) != 1) {
    return absl::InternalError("OpenSSL has no source of random bytes");
  }
  policy.num_api_keys_ = options.api_keys.size();
  for (const std::string& key : options.api_keys) policy.digests_.push_back(DigestOf(key));
  for (const std::string& key : options.admin_keys) {
    const auto same = static_cast<size_t>(policy.Find(key));
    if (same > 0 && same <= policy.num_api_keys_) {
      return Invalid("a key is in both --api-key-file and --admin-key-file: keep it in one");
    }
    policy.digests_.push_back(DigestOf(key));
  }
  return policy;
}

absl::StatusOr<KeyId> AccessPolicy::Check(Privilege needed, const Caller& caller) const {
  if (needed == Privilege::kNone) return KeyId::kNone;
  if (needs_certificate_ && !caller.certificate) {
    return absl::PermissionDeniedError("this needs a client certificate");
  }
  const KeyId key = KeyOf(caller);

  const bool has_admin_keys = digests_.size() > num_api_keys_;
  const bool needs_admin_key = has_admin_keys && needed != Privilege::kUse;
  if (key == KeyId::kNone && (needs_admin_key || num_api_keys_ > 0)) {
    if (!KeyIn(caller.authorization).empty() || !caller.api_key.empty()) {
      return absl::UnauthenticatedError("the key is not valid");
    }
    return absl::UnauthenticatedError(
        fmt::format("this needs an {} key, sent as \"Authorization: Bearer KEY\"",
                    needs_admin_key ? "admin" : "API"));
  }
  if (needs_admin_key && static_cast<size_t>(key) <= num_api_keys_) {
    return absl::PermissionDeniedError("this needs an admin key, not an API key");
  }
  if (needed == Privilege::kControl && !has_admin_keys) {
    RETURN_IF_ERROR(CheckControlWithoutAdminKeys(caller, key));
  }
  return key == KeyId::kNone && needs_certificate_ ? IdOf(*caller.certificate) : key;
}

bool AccessPolicy::HasValidKey(const Caller& caller) const { return KeyOf(caller) != KeyId::kNone; }

// A client may send both headers, with a key for another service in one.
KeyId AccessPolicy::KeyOf(const Caller& caller) const {
  for (const std::string_view shown : {KeyIn(caller.authorization), caller.api_key}) {
    const KeyId key = shown.empty() ? KeyId::kNone : Find(shown);
    if (key != KeyId::kNone) return key;
  }
  return KeyId::kNone;
}

absl::Status AccessPolicy::CheckControlWithoutAdminKeys(const Caller& caller, KeyId key) const {
  if (!on_loopback_) {
    return absl::PermissionDeniedError(
        "flush, sleep and wake are off: the server is not on loopback, and has no "
        "--admin-key-file");
  }
  const std::optional<std::string_view> reason = caller.from_page && key == KeyId::kNone
                                                     ? "it comes from a web page"
                                                     : WhyNotDirect(caller, host_);
  if (!reason) return absl::OkStatus();
  return absl::PermissionDeniedError(fmt::format(
      "without --admin-key-file, flush, sleep and wake are only for direct clients on the "
      "server's machine, and this call is not taken for one: {}",
      *reason));
}

// The top bit keeps these apart from the keys' numbers.
KeyId AccessPolicy::IdOf(const Digest& certificate) const {
  std::string salted(secret_.begin(), secret_.end());
  salted.append(certificate.begin(), certificate.end());
  uint64_t id = 0;
  std::memcpy(&id, DigestOf(salted).data(), sizeof id);
  return KeyId{id | (uint64_t{1} << 63)};
}

// Comparing digests hides the keys' lengths too. Every one is compared, without a branch.
KeyId AccessPolicy::Find(std::string_view key) const {
  const Digest shown = DigestOf(key);
  uint32_t found = 0;
  for (uint32_t index = 0; index < digests_.size(); ++index) {
    const uint32_t same = CRYPTO_memcmp(shown.data(), digests_[index].data(), shown.size()) == 0;
    found = (found & (same - 1)) | ((index + 1) & -same);
  }
  return KeyId{found};
}

}  // namespace cistern
