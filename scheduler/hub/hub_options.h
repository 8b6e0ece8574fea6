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
  std::string login;         // "user:password" from the endpoint's URL. Sent only to the endpoint.
  std::string token;         // Sent to the endpoint, and never to a host that it redirects to.
  std::string token_notice;  // Why the token file was ignored. Shown before any request.
  bool withholds_token = false;  // The user has asked that no token be sent.
  std::filesystem::path cache_dir;
  bool use_symlinks = true;
  bool offline = false;

  // Certificates to trust in place of the system's.
  std::string ca_file;
  std::string ca_dir;

  std::chrono::seconds stall_timeout{30};      // A transfer that is silent this long has failed.
  std::chrono::seconds head_timeout{30};       // The same for a HEAD request.
  std::chrono::milliseconds retry_delay{500};  // Doubles with each failure in a row.

  std::ostream* progress = nullptr;  // Where messages go. Null for none.
  bool progress_is_terminal = false;
};

// Reads the variables that huggingface_hub reads, and sends progress to stderr.
HubOptions HubOptionsFromEnvironment();

}  // namespace cistern
