#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "scheduler/api/security.h"

namespace cistern {

// Each is empty if its flag was not given.
struct SecurityFlags {
  std::string api_key_file;
  std::string admin_key_file;
  TlsFiles tls;
  AllowedOrigins allowed_origins;
};

struct LoadedSecurity {
  Security security;
  std::vector<std::string> warnings;  // About what the settings leave open to the network.
};

// Reads the files, for a server that will listen on `host`.
absl::StatusOr<LoadedSecurity> LoadSecurity(const SecurityFlags& flags, const std::string& host);

}  // namespace cistern
