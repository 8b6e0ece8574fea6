#include "common/rpc/worker_credentials.h"

#include <absl/strings/ascii.h>
#include <openssl/crypto.h>

#include <algorithm>

#include "common/os/file.h"

namespace cistern {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 1024;

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string token, ReadTextFile(path));
  absl::StripAsciiWhitespace(&token);
  if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid("{}: a token is one line of {} to {} ASCII characters, with no spaces", path,
                   kMinTokenBytes, kMaxTokenBytes);
  }
  return token;
}

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string pem, ReadTextFile(path));
  if (pem.find("-----BEGIN ") == std::string::npos) return Invalid("{}: is not in PEM", path);
  return pem;
}

}  // namespace

absl::StatusOr<WorkerCredentials> ReadCredentials(const WorkerCredentials& paths) {
  WorkerCredentials contents;
  ASSIGN_OR_RETURN(contents.token, ReadToken(paths.token));
  ASSIGN_OR_RETURN(contents.certificate, ReadPem(paths.certificate));
  ASSIGN_OR_RETURN(contents.key, ReadPem(paths.key));
  ASSIGN_OR_RETURN(contents.peer_ca, ReadPem(paths.peer_ca));
  return contents;
}

bool IsToken(std::string_view shown, std::string_view token) {
  return shown.size() == token.size() &&
         CRYPTO_memcmp(shown.data(), token.data(), token.size()) == 0;
}

}  // namespace cistern
