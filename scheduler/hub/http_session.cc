#include "scheduler/hub/http_session.h"

#include <curl/curl.h>

#include <array>
#include <chrono>
#include <string_view>

#include "common/check.h"

namespace cistern {
namespace {

using Clock = std::chrono::steady_clock;

// Short, so that a machine with no route to the hub soon turns to its cache.
constexpr long kConnectTimeoutSeconds = 10;

// "scheme host port", or empty if the URL is malformed.
std::string OriginOf(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
    origin.append(text).push_back(' ');
    curl_free(text);
  }
  return origin;
}

int StatusOf(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

// The state of one request, shared with libcurl's callbacks.
struct Transfer {
  CURL* curl = nullptr;
  const BodySink* sink = nullptr;
  int64_t offset = 0;
  std::chrono::seconds stall_timeout{};

  int64_t received_bytes = 0;
  Clock::time_point last_heard = Clock::now();
  absl::Status failure;  // Why a callback ended the transfer.
};

size_t OnBody(char* data, size_t /*unit*/, size_t size, void* argument) {
  Transfer& transfer = *static_cast<Transfer*>(argument);
  const int status = StatusOf(transfer.curl);
  if (status != 200 && status != 206) return size;  // An endless error page counts as a stall.

  const int64_t start = status == 206 ? transfer.offset : 0;
  transfer.failure = (*transfer.sink)(start + transfer.received_bytes, {data, size});
  transfer.received_bytes += size;
  transfer.last_heard = Clock::now();
  return transfer.failure.ok() ? size : CURL_WRITEFUNC_ERROR;
}

// Called at least once a second. Anything but zero ends the transfer.
int OnTick(void* argument, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  Transfer& transfer = *static_cast<Transfer*>(argument);
  if (Clock::now() - transfer.last_heard < transfer.stall_timeout) return 0;
  transfer.failure = absl::UnavailableError(
      fmt::format("the server sent nothing for {} s", transfer.stall_timeout.count()));
  return 1;
}

void SetSessionOptions(CURL* curl, const HubOptions& options) {
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "cistern");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L * 1024);
  // A compressed reply would have another ETag and length than the file's.
  curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, OnTick);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (!options.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, options.ca_file.c_str());
  if (!options.ca_dir.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, options.ca_dir.c_str());
}

// As in huggingface_hub, a login in the endpoint's URL is sent in place of the token.
void SetCredentials(CURL* curl, const HubOptions& options) {
  if (!options.login.empty()) {
    char* login = curl_easy_unescape(curl, options.login.c_str(), 0, nullptr);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BASIC);
    curl_easy_setopt(curl, CURLOPT_USERPWD, login);
    curl_free(login);
  } else if (!options.token.empty()) {
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, options.token.c_str());
  }
}

// libcurl quotes a proxy's URL that it cannot use, with any password in it.
absl::Status NetworkError(CURLcode code, std::string_view details) {
  if (details.find('@') != std::string_view::npos) {
    return absl::UnavailableError(
        "the proxy's URL cannot be used: check https_proxy, http_proxy and all_proxy, and "
        "percent-encode any password");
  }
  return absl::UnavailableError(details.empty() ? curl_easy_strerror(code) : std::string(details));
}

}  // namespace

std::string PercentEncoded(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> encoded(curl_easy_escape(nullptr, text.c_str(), 0),
                                                       curl_free);
  CISTERN_CHECK(encoded != nullptr);
  return encoded.get();
}

HttpSession::HttpSession(const HubOptions& options)
    : options_(options), curl_(curl_easy_init(), curl_easy_cleanup) {}

absl::StatusOr<HttpReply> HttpSession::Head(const std::string& url) {
  return Send(url, {}, nullptr);
}

absl::StatusOr<HttpReply> HttpSession::Get(const std::string& url, HttpRange range,
                                           const BodySink& sink) {
  return Send(url, range, &sink);
}

std::string HttpSession::Header(const char* name) const {
  curl_header* header = nullptr;
  if (curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &header) != CURLHE_OK) return "";
  return header->value;
}

std::chrono::seconds HttpSession::RetryAfter() const {
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
  return std::chrono::seconds(seconds);
}

absl::StatusOr<HttpReply> HttpSession::Send(const std::string& url, HttpRange range,
                                            const BodySink* sink) {
  CURL* curl = curl_.get();
  if (curl == nullptr) return absl::InternalError("libcurl failed to start");
  const std::string origin = OriginOf(url);
  if (!origin.starts_with("http ") && !origin.starts_with("https ")) {
    // The URL is not shown, as it may hold a password or a signature.
    return Invalid("{} is not an http or https URL",
                   url.starts_with(options_.endpoint) ? "HF_ENDPOINT" : "the hub's redirect");
  }

  Transfer transfer{
      .curl = curl,
      .sink = sink,
      .offset = range.begin,
      .stall_timeout = sink != nullptr ? options_.stall_timeout : options_.head_timeout};
  std::array<char, CURL_ERROR_SIZE> error{};
  curl_easy_reset(curl);
  SetSessionOptions(curl, options_);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, sink == nullptr ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  if (range.begin > 0 || range.end) {
    const std::string last = range.end ? std::to_string(*range.end - 1) : "";
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-{}", range.begin, last).c_str());
  }
  if (origin == OriginOf(options_.endpoint)) SetCredentials(curl, options_);

  const CURLcode code = curl_easy_perform(curl);
  // Closing a connection later must not reach into this frame.
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
  RETURN_IF_ERROR(transfer.failure);
  if (code != CURLE_OK) return NetworkError(code, error.data());
  const char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  return HttpReply{.status = StatusOf(curl), .redirect = redirect != nullptr ? redirect : ""};
}

}  // namespace cistern
