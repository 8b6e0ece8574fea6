#include "scheduler/api/allowed_origins.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "scheduler/api/caller.h"

namespace cistern {
namespace {

constexpr std::string_view kSchemeEnd = "://";

std::string_view HostOf(std::string_view origin) {
  return origin.substr(origin.find(kSchemeEnd) + kSchemeEnd.size());
}

// As a browser writes it: in lower case, with no final slash and no default port.
absl::StatusOr<std::string> Normalized(absl::string_view text) {
  std::string origin = absl::AsciiStrToLower(absl::StripSuffix(text, "/"));
  if (origin == "null") {
    return Invalid("any page can take the origin null: serve your page over HTTP, or allow *");
  }
  const size_t scheme_size = origin.find(kSchemeEnd);
  if (scheme_size == 0 || scheme_size == std::string::npos || HostOf(origin).empty() ||
      HostOf(origin).find_first_of("/?#@*") != std::string_view::npos ||
      !std::ranges::all_of(origin, absl::ascii_isgraph) || origin.size() > kMaxOriginBytes) {
    return Invalid(
        "\"{}\" is not an origin: give a scheme, a host and any port, as in "
        "http://localhost:3000, in up to {} ASCII characters and with no path or wildcard",
        std::string(text), kMaxOriginBytes);
  }
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443"))) {
    origin.erase(origin.rfind(':'));
  }
  return origin;
}

}  // namespace

absl::Status AllowedOrigins::Add(std::string_view list) {
  absl::string_view items = absl::StripAsciiWhitespace({list.data(), list.size()});
  if (absl::ConsumePrefix(&items, "[")) absl::ConsumeSuffix(&items, "]");
  for (const absl::string_view item :
       absl::StrSplit(items, absl::ByAnyChar(", \""), absl::SkipEmpty())) {
    if (item == "*") {
      allows_any_ = true;
    } else {
      ASSIGN_OR_RETURN(std::string origin, Normalized(item));
      origins_.push_back(std::move(origin));
    }
  }
  return absl::OkStatus();
}

bool AllowedOrigins::Names(std::string_view origin) const {
  return std::ranges::count(origins_, origin) > 0;
}

bool AllowedOrigins::AllowsHost(std::string_view name) const {
  return allows_any_ || std::ranges::any_of(origins_, [name](const std::string& origin) {
           return HostNameOf(HostOf(origin)) == name;
         });
}

}  // namespace cistern
