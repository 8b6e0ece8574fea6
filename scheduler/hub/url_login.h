#pragma once

#include <string>

namespace cistern {

// Takes "user:password@" out of a URL, and returns it without the "@". Empty if there is none.
inline std::string TakeLogin(std::string& url) {
  const size_t scheme_end = url.find("://");
  const size_t start = scheme_end == std::string::npos ? 0 : scheme_end + 3;
  const size_t at = url.rfind('@', url.find('/', start));
  if (at == std::string::npos || at < start) return "";
  std::string login = url.substr(start, at - start);
  url.erase(start, at + 1 - start);
  return login;
}

}  // namespace cistern
