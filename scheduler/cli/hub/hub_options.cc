#include "scheduler/cli/hub/hub_options.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <iostream>

#include "common/file.h"

namespace cistern {
namespace {

// The first of the variables that is set and not empty.
std::string Variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

std::filesystem::path HomeFolder() {
  if (std::string home = Variable({"HOME"}); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

// No shell has expanded the "~" in a value that comes from a Dockerfile or a unit file.
std::filesystem::path PathVariable(std::initializer_list<const char*> names,
                                   const std::filesystem::path& fallback) {
  std::string value = Variable(names, fallback);
  if (value.starts_with("~/")) return HomeFolder() / value.substr(2);
  return value;
}

bool IsTrue(const std::string& value) {
  const std::string word = absl::AsciiStrToLower(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

absl::StatusOr<std::string> ReadTokenFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string token, ReadTextFile(path));
  std::erase_if(token, absl::ascii_isspace);
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  return Invalid("{}: has characters that no token has; save it as UTF-8", path.string());
}

}  // namespace

HubOptions HubOptionsFromEnvironment() {
  const std::filesystem::path user_cache =
      PathVariable({"XDG_CACHE_HOME"}, HomeFolder() / ".cache");
  const std::filesystem::path hub_home = PathVariable({"HF_HOME"}, user_cache / "huggingface");

  HubOptions options;
  options.cache_dir = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home / "hub");
  options.offline = IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.endpoint = Variable({"HF_ENDPOINT"}, options.endpoint);
  while (options.endpoint.ends_with('/')) options.endpoint.pop_back();

  options.token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  std::erase_if(options.token, absl::ascii_isspace);
  if (options.token.empty()) {
    const absl::StatusOr<std::string> token =
        ReadTokenFile(PathVariable({"HF_TOKEN_PATH"}, hub_home / "token"));
    options.token = token.value_or("");
    if (!token.ok() && !absl::IsNotFound(token.status())) {
      options.token_notice = fmt::format("Going on without a token: {}", MessageOf(token.status()));
    }
  }

  options.ca_file = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  options.ca_dir = Variable({"SSL_CERT_DIR"});
  if (int seconds = 0;
      absl::SimpleAtoi(Variable({"HF_HUB_DOWNLOAD_TIMEOUT"}), &seconds) && seconds > 0) {
    options.stall_timeout = std::chrono::seconds(seconds);
  }

  options.progress = &std::cerr;
  options.progress_is_terminal = isatty(STDERR_FILENO) == 1;
  return options;
}

}  // namespace cistern
