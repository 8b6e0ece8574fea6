#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

inline constexpr size_t kMaxOriginBytes = 300;

// The web pages that may call the server, by origin: "https://chat.example.com:8443".
class AllowedOrigins {
 public:
  // Takes origins or "*", separated by commas or as vLLM's JSON list.
  absl::Status Add(std::string_view list);

  bool allows_any() const { return allows_any_; }

  // `origin` is as a browser sends it.
  bool Names(std::string_view origin) const;
  bool Allows(std::string_view origin) const { return allows_any_ || Names(origin); }

  // Whether a page from this host is allowed, on any port. `name` is from HostNameOf.
  bool AllowsHost(std::string_view name) const;

 private:
  std::vector<std::string> origins_;
  bool allows_any_ = false;
};

}  // namespace cistern
