// The certificates of either end of a connection to the server.
#pragma once

#include <memory>
#include <string>

#include "common/status.h"

struct ssl_ctx_st;

namespace cistern {

// Each is empty, or holds the path or the contents of a file in PEM.
struct TlsFiles {
  std::string certificate;  // With any intermediates after it.
  std::string key;
  std::string peer_ca;  // The authority that must have signed the other end's certificate.
};

// Files that are known to parse, and to belong together.
struct TlsIdentity {
  TlsFiles pem;
  std::shared_ptr<ssl_ctx_st> context;  // OpenSSL's, which has them loaded. Null without a file.
};

// Reads the files at `paths`. An error names the file and says what is wrong with it.
absl::StatusOr<TlsIdentity> LoadTls(const TlsFiles& paths);

}  // namespace cistern
