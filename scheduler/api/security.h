#pragma once

#include "scheduler/api/access.h"
#include "scheduler/api/allowed_origins.h"
#include "scheduler/api/tls.h"

namespace cistern {

// What stands between a client and the services, on both ports. It outlives both servers.
struct Security {
  AccessPolicy access;
  TlsIdentity tls;
  AllowedOrigins origins;

  bool uses_tls() const { return !tls.pem.certificate.empty(); }
  bool wants_client_certificates() const { return !tls.pem.peer_ca.empty(); }
};

}  // namespace cistern
