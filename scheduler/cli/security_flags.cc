#include "scheduler/cli/security_flags.h"

#include <utility>

#include "scheduler/api/key_file.h"
#include "scheduler/api/tcp.h"

namespace cistern {
namespace {

absl::StatusOr<std::vector<std::string>> ReadKeys(const char* flag, const std::string& path) {
  if (path.empty()) return std::vector<std::string>();
  absl::StatusOr<std::vector<std::string>> keys = ReadKeyFile(path);
  RETURN_IF_ERROR(WithContext(keys.status(), flag));
  return keys;
}

std::vector<std::string> WarningsFor(const SecurityFlags& flags, const std::string& host) {
  std::vector<std::string> warnings;
  if (flags.api_key_file.empty()) {
    warnings.push_back(fmt::format(
        "no API key is set, so whoever can connect to {} can use the model: give --api-key-file",
        host));
  }
  if (flags.admin_key_file.empty()) {
    warnings.push_back(fmt::format(
        "flush, sleep and wake are off, as {} is not loopback: give --admin-key-file", host));
  }
  const bool has_keys = !flags.api_key_file.empty() || !flags.admin_key_file.empty();
  if (has_keys && flags.tls.certificate.empty()) {
    warnings.emplace_back(
        "keys cross the network in clear text, unless a proxy encrypts them: give --tls-cert and "
        "--tls-key");
  }
  return warnings;
}

}  // namespace

absl::StatusOr<LoadedSecurity> LoadSecurity(const SecurityFlags& flags, const std::string& host) {
  AccessPolicy::Options options{.host = host, .needs_certificate = !flags.tls.peer_ca.empty()};
  ASSIGN_OR_RETURN(options.api_keys, ReadKeys("--api-key-file", flags.api_key_file));
  ASSIGN_OR_RETURN(options.admin_keys, ReadKeys("--admin-key-file", flags.admin_key_file));
  ASSIGN_OR_RETURN(AccessPolicy access, AccessPolicy::Create(options));
  ASSIGN_OR_RETURN(TlsIdentity tls, LoadTls(flags.tls));
  LoadedSecurity loaded{.security = {std::move(access), std::move(tls), flags.allowed_origins}};
  if (!IsLoopback(host)) loaded.warnings = WarningsFor(flags, host);
  if (flags.allowed_origins.allows_any() && flags.api_key_file.empty()) {
    loaded.warnings.emplace_back(
        "any web page can use the model, as --allowed-origins has *: name the origins, or give "
        "--api-key-file");
  }
  return loaded;
}

}  // namespace cistern
