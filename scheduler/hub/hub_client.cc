#include "scheduler/hub/hub_client.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/json_file.h"
#include "common/units.h"
#include "scheduler/hub/names.h"

namespace cistern {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int64_t kMaxListBytes = 4 * kMiB;

// An ETag is "value" or W/"value".
std::string ValueOfEtag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

// Calls `request` on each URL in turn, until it gives a reply that is not a redirect. Returns that
// reply's status.
template <typename Request>
absl::StatusOr<int> FollowRedirects(std::string url, const Request& request) {
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    ASSIGN_OR_RETURN(HttpReply reply, request(url));
    if (reply.redirect.empty()) return reply.status;
    if (absl::StartsWithIgnoreCase(url, "https:") &&
        !absl::StartsWithIgnoreCase(reply.redirect, "https:")) {
      return Invalid("the hub redirected from https to an unencrypted address");
    }
    url = std::move(reply.redirect);
  }
  return Invalid("the hub redirected more than {} times", kMaxRedirects);
}

}  // namespace

HubClient::HubClient(std::string model_id, const HubOptions& options)
    : model_id_(std::move(model_id)), options_(options), session_(options) {}

absl::StatusOr<RemoteFile> HubClient::Describe(const std::string& revision,
                                               const std::string& name) {
  // The hub describes a file in the headers of its redirect. The storage server that it redirects
  // to has a different ETag. So for each header, the first reply that has it is used.
  std::string commit;
  std::string etag;
  std::string size;
  const auto note = [this](std::string& value, const char* header) {
    if (value.empty()) value = session_.Header(header);
  };
  const auto head = [&](const std::string& url) -> absl::StatusOr<HttpReply> {
    ASSIGN_OR_RETURN(HttpReply reply, session_.Head(url));
    note(commit, "X-Repo-Commit");
    note(etag, "X-Linked-Etag");
    note(size, "X-Linked-Size");
    // The redirect is not followed if it says enough, since a signed URL may be valid for GET only.
    if (!reply.redirect.empty() && !etag.empty() && !size.empty()) return HttpReply{.status = 200};
    return reply;
  };
  ASSIGN_OR_RETURN(const int status, FollowRedirects(UrlOf(revision, name), head));

  if (status == 404) {
    const std::string reason = session_.Header("X-Error-Code");
    if (reason.empty()) return RemoteFile{.name = name};  // A mirror may not say what is missing.
    if (reason == "EntryNotFound") {
      return RemoteFile{.name = name, .commit = IsCommit(commit) ? commit : ""};
    }
  }
  if (status != 200) return Failure(status);

  note(etag, "ETag");
  note(size, "Content-Length");
  RemoteFile file{.name = name, .commit = commit, .exists = true};
  if (!IsCommit(file.commit)) {
    return Invalid(
        "{} does not answer like a hub: it names no commit; check HF_ENDPOINT and any proxy",
        options_.endpoint);
  }
  if (!size.empty()) {
    int64_t size_bytes = 0;
    if (!absl::SimpleAtoi(size, &size_bytes) || size_bytes < 0) {
      return Invalid("the hub gave no valid size");
    }
    file.size_bytes = size_bytes;
  }
  // A mirror's ETag is not always a hash of the file.
  etag = ValueOfEtag(etag);
  if (IsHash(etag)) {
    file.hash = etag;
  } else if (!IsPlainName(etag) || !file.size_bytes) {
    return Invalid("the hub gave no valid hash");
  }
  return file;
}

absl::Status HubClient::Read(const RemoteFile& file, HttpRange range, const BodySink& sink) {
  // Starts from the hub each time, because a signed URL can expire during a long download.
  const auto get = [&](const std::string& url) { return session_.Get(url, range, sink); };
  ASSIGN_OR_RETURN(const int status, FollowRedirects(UrlOf(file.commit, file.name), get));
  return status == 200 || status == 206 ? absl::OkStatus() : Failure(status);
}

absl::StatusOr<std::vector<std::string>> HubClient::ListFiles(const std::string& revision) {
  absl::Status no_list = absl::UnimplementedError(
      fmt::format("{} gives no list of the model's files", options_.endpoint));
  std::string text;
  const BodySink sink = [&](int64_t position, std::string_view bytes) {
    text += bytes;
    return position + std::ssize(bytes) > kMaxListBytes ? no_list : absl::OkStatus();
  };
  const std::string url = fmt::format("{}/api/models/{}/revision/{}", options_.endpoint, model_id_,
                                      PercentEncoded(revision));
  const auto get = [&](const std::string& next) { return session_.Get(next, {}, sink); };
  ASSIGN_OR_RETURN(const int status, FollowRedirects(url, get));
  if (status == 404 && session_.Header("X-Error-Code").empty()) return no_list;
  if (status != 200) return Failure(status);

  const absl::StatusOr<nlohmann::json> model = ParseJsonObject(text);
  if (!model.ok() || !model->contains("siblings")) return no_list;
  std::vector<std::string> names;
  for (const nlohmann::json& file : model->at("siblings")) {
    const auto name = file.find("rfilename");
    if (name != file.end() && name->is_string()) names.push_back(name->get<std::string>());
  }
  return names;
}

std::chrono::seconds HubClient::RequestedWait() const {
  // In `RateLimit: "resolvers";r=0;t=55`, no requests remain for the next 55 seconds.
  std::string limit = session_.Header("RateLimit");
  std::erase(limit, ' ');
  constexpr std::string_view kUsedUp = ";r=0;t=";
  const size_t found = limit.find(kUsedUp);
  const std::chrono::seconds until_reset(
      found == std::string::npos ? 0 : std::strtoll(&limit[found + kUsedUp.size()], nullptr, 10));
  return std::max({std::chrono::seconds(0), until_reset, session_.RetryAfter()});
}

std::string HubClient::UrlOf(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, model_id_, PercentEncoded(revision),
                     absl::StrReplaceAll(PercentEncoded(name), {{"%2F", "/"}}));
}

absl::Status HubClient::Failure(int status) const {
  const std::string reason = session_.Header("X-Error-Code");
  const char* advice =
      options_.token.empty() ? "set HF_TOKEN" : "check that your token gives access to it";
  if (options_.withholds_token) advice = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN to send a token";
  if (reason == "GatedRepo") {
    return absl::PermissionDeniedError(
        fmt::format("the model is gated: ask for access at {}/{}, and {}", options_.endpoint,
                    model_id_, advice));
  }
  if (reason == "RevisionNotFound") {
    return absl::NotFoundError(fmt::format("the model has no revision {}", options_.revision));
  }
  if (reason == "RepoNotFound" && status == 404) {
    return absl::PermissionDeniedError(
        fmt::format("the hub has no such model; if it is private, {}", advice));
  }
  // To someone who is not logged in, the hub does not tell a private model from a missing one.
  if (status == 401 || status == 403) {
    return absl::PermissionDeniedError(fmt::format(
        "the hub refused access (HTTP {}): check the model's name; if it is private, {}", status,
        advice));
  }
  const bool temporary = status == 408 || status == 429 || status >= 500;
  return {temporary ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
          fmt::format("the hub answered HTTP {}", status)};
}

}  // namespace cistern
