#include "scheduler/hub/hub_options.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <iostream>

#include "common/os/file.h"
#include "scheduler/hub/url_login.h"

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

// Replaces $NAME and ${NAME}, unless the variable is not set.
std::string ExpandVariables(std::string text) {
  const auto is_in_name = [](char letter) { return absl::ascii_isalnum(letter) || letter == '_'; };
  for (size_t start = text.find('$'); start != std::string::npos; start = text.find('$', start)) {
    const size_t num_braces = text[start + 1] == '{' ? 1 : 0;
    const size_t name = start + 1 + num_braces;
    size_t end = name;
    while (is_in_name(text[end])) ++end;
    const char* value = std::getenv(text.substr(name, end - name).c_str());
    if (value == nullptr || (num_braces == 1 && text[end] != '}')) {
      start = end;
    } else {
      text.replace(start, end + num_braces - start, value);
      start += std::strlen(value);
    }
  }
  return text;
}

// Expands "~" and "$HOME" itself, since no shell has done so for a value that comes from a
// Kubernetes manifest or a systemd unit.
std::filesystem::path PathVariable(std::initializer_list<const char*> names,
                                   const std::filesystem::path& fallback) {
  std::string value = ExpandVariables(Variable(names));
  if (value.empty()) return fallback;
  if (value == "~") return HomeFolder();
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

void FindToken(const std::filesystem::path& hub_home, HubOptions& options) {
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
}

std::chrono::seconds SecondsVariable(const char* name, std::chrono::seconds fallback) {
  int seconds = 0;
  const bool is_set = absl::SimpleAtoi(Variable({name}), &seconds) && seconds > 0;
  return is_set ? std::chrono::seconds(seconds) : fallback;
}

}  // namespace

HubOptions HubOptionsFromEnvironment() {
  const std::filesystem::path user_cache =
      PathVariable({"XDG_CACHE_HOME"}, HomeFolder() / ".cache");
  const std::filesystem::path hub_home = PathVariable({"HF_HOME"}, user_cache / "huggingface");

  HubOptions options;
  options.cache_dir = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home / "hub");
  options.use_symlinks = !IsTrue(Variable({"HF_HUB_DISABLE_SYMLINKS"}));
  options.offline = IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.endpoint = Variable({"HF_ENDPOINT"}, options.endpoint);
  while (options.endpoint.ends_with('/')) options.endpoint.pop_back();
  options.login = TakeLogin(options.endpoint);

  options.withholds_token = IsTrue(Variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}));
  if (!options.withholds_token) FindToken(hub_home, options);

  options.ca_file = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  options.ca_dir = Variable({"SSL_CERT_DIR"});
  options.stall_timeout = SecondsVariable("HF_HUB_DOWNLOAD_TIMEOUT", options.stall_timeout);
  options.head_timeout = SecondsVariable("HF_HUB_ETAG_TIMEOUT", options.stall_timeout);

  options.progress = &std::cerr;
  options.progress_is_terminal = isatty(STDERR_FILENO) == 1;
  return options;
}

}  // namespace cistern
