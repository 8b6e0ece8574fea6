#pragma once

#include <chrono>
#include <filesystem>
#include <iosfwd>
#include <string>

namespace cistern {

struct HubOptions {
  std::string revision = "main";  // A branch, a tag or a commit.
  bool weights = true;            // False fetches only the settings and the tokenizer.

  std::string endpoint = "https://huggingface.co";
  std::string login;  // "user:password", if the endpoint's URL had that. Sent as the token is.
  std::string token;  // Sent to the endpoint, and never to a host that it redirects to.
  std::string token_notice;      // Why a token file is not used. Said before the hub is asked.
  bool withholds_token = false;  // The user has asked that none be sent.
  std::filesystem::path cache_dir;
  bool use_symlinks = true;
  bool offline = false;

  // Certificates to trust in place of the system's.
  std::string ca_file;
  std::string ca_dir;

  std::chrono::seconds stall_timeout{30};      // A transfer that is silent this long has failed.
  std::chrono::seconds head_timeout{30};       // The same for a question about a file.
  std::chrono::milliseconds retry_delay{500};  // Doubles with each failure in a row.

  std::ostream* progress = nullptr;  // Null says nothing.
  bool progress_is_terminal = false;
};

// Reads the variables that huggingface_hub reads, and sends progress to stderr.
HubOptions HubOptionsFromEnvironment();

}  // namespace cistern
