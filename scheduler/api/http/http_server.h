#pragma once

#include <memory>
#include <string>

#include "common/status.h"
#include "scheduler/api/security.h"
#include "scheduler/engine/services.h"
#include "scheduler/engine/telemetry/log.h"

namespace cistern {

// Serves the HTTP routes, on one thread of its own.
class HttpServer {
 public:
  // Listens on `host`, a name or an address. Port 0 picks a free one. What `services` refers to
  // must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Services& services,
                                                           const Security& security, Log& log,
                                                           const std::string& host, int port);

  // Stops. The engine and the intake must have finished with this server's requests.
  ~HttpServer();

  int port() const;

  // Refuses every later request with a body, and keeps no connection alive after its reply. The
  // server is drained once the earlier requests have ended, and their clients have acknowledged the
  // replies over TCP.
  void BeginDrain();
  bool drained() const;

  // Stops accepting, gives the replies under way a moment to be written, closes every connection,
  // which drops its Generation, and joins the thread. A second call does nothing.
  void Stop();

 private:
  class Listener;
  explicit HttpServer(std::unique_ptr<Listener> listener);

  std::unique_ptr<Listener> listener_;
};

}  // namespace cistern
