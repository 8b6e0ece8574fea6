#include "scheduler/bench/load.h"

#include <curl/curl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "common/units.h"
#include "scheduler/bench/json_member.h"

#include "scheduler/hub/url_login.h"

namespace cistern {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kLongestWaitSeconds = 1;

// One request, ready for libcurl to make.
class Transfer {
 public:
  using Sink = std::function<void(std::string_view)>;

  // Without a body it is a GET.
  Transfer(const BenchTarget& target, std::string_view path, std::string body, Sink sink)
      : body_(std::move(body)), sink_(std::move(sink)) {
    std::string_view base = target.base_url;
    while (base.ends_with('/')) base.remove_suffix(1);
    if (base.ends_with("/v1")) base.remove_suffix(3);
    url_ = fmt::format("{}{}", base, path);
    AddHeader("Content-Type: application/json");
    AddHeader("Expect:");  // It would add a round trip to a large prompt.
    if (!target.api_key.empty()) AddHeader("Authorization: Bearer " + target.api_key);

    curl_easy_setopt(get(), CURLOPT_URL, url_.c_str());
    curl_easy_setopt(get(), CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(get(), CURLOPT_PROXY, "");
    curl_easy_setopt(get(), CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(get(), CURLOPT_TIMEOUT, long{target.timeout_seconds});
    curl_easy_setopt(get(), CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(get(), CURLOPT_WRITEFUNCTION, OnBytes);
    curl_easy_setopt(get(), CURLOPT_WRITEDATA, &sink_);
    if (!target.ca_file.empty()) curl_easy_setopt(get(), CURLOPT_CAINFO, target.ca_file.c_str());
    if (!body_.empty()) curl_easy_setopt(get(), CURLOPT_POSTFIELDS, body_.c_str());
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  CURL* get() const { return curl_.get(); }

  int http_status() const {
    long status = 0;
    curl_easy_getinfo(get(), CURLINFO_RESPONSE_CODE, &status);
    return static_cast<int>(status);
  }

  absl::Status Explain(CURLcode code) const {
    if (code == CURLE_OK) return absl::OkStatus();
    const char* cause = code == CURLE_UNSUPPORTED_PROTOCOL
                            ? "it does not speak HTTP; is it the gRPC port?"
                            : curl_easy_strerror(code);
    std::string shown = url_;
    TakeLogin(shown);
    return absl::UnavailableError(fmt::format("{}: {}", shown, cause));
  }

 private:
  static size_t OnBytes(char* data, size_t /*unit*/, size_t size, void* sink) {
    (*static_cast<Sink*>(sink))({data, size});
    return size;
  }

  void AddHeader(const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  std::string url_;
  std::string body_;
  Sink sink_;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
};

// The streams that are open, and the traces of those that have ended.
class Streams {
 public:
  Streams(const BenchTarget& target, const char* path) : target_(target), path_(path) {}

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  int num_open() const { return static_cast<int>(open_.size()); }
  std::vector<ReplyTrace>& ended() { return ended_; }

  void Open(Workload::Request request) {
    auto recorder = std::make_unique<TraceRecorder>(request.due_seconds.value_or(seconds()));
    auto transfer = std::make_unique<Transfer>(
        target_, path_, std::move(request.body),
        [this, &into = *recorder](std::string_view bytes) { into.Add(bytes, seconds()); });
    CURL* curl = transfer->get();
    curl_multi_add_handle(multi_.get(), curl);
    open_[curl] = {std::move(recorder), std::move(transfer)};
  }

  // Returns as soon as anything has happened.
  void Advance(double max_seconds) {
    const int wait_milliseconds = static_cast<int>(std::ceil(1000 * std::max(max_seconds, 0.0)));
    curl_multi_poll(multi_.get(), nullptr, 0, wait_milliseconds, nullptr);
    int count = 0;
    curl_multi_perform(multi_.get(), &count);
    while (const CURLMsg* message = curl_multi_info_read(multi_.get(), &count)) {
      const auto [recorder, transfer] = std::move(open_.extract(message->easy_handle).mapped());
      ended_.push_back(std::move(*recorder).Finish(transfer->Explain(message->data.result),
                                                   transfer->http_status(), seconds()));
      curl_multi_remove_handle(multi_.get(), transfer->get());
    }
  }

 private:
  const BenchTarget& target_;
  const char* path_;
  std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> multi_{curl_multi_init(), curl_multi_cleanup};
  std::map<CURL*, std::pair<std::unique_ptr<TraceRecorder>, std::unique_ptr<Transfer>>> open_;
  std::vector<ReplyTrace> ended_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace

absl::StatusOr<std::string> AskForModelName(const BenchTarget& target) {
  std::string body;
  const Transfer transfer(target, "/v1/models", "", [&body](std::string_view bytes) {
    if (std::ssize(body) < 16 * kMiB) body += bytes;
  });
  RETURN_IF_ERROR(transfer.Explain(curl_easy_perform(transfer.get())));
  if (transfer.http_status() != 200) {
    return WithContext(HttpFailure(transfer.http_status(), body), "/v1/models");
  }
  for (const JsonValue model : MemberOf(JsonValue::Parse(body).value_or(JsonValue()), "data")) {
    if (std::string name = TextOf(MemberOf(model, "id")); !name.empty()) return name;
  }
  return Invalid("/v1/models lists no model: give --model");
}

std::vector<ReplyTrace> RunLoad(const BenchTarget& target, Workload& workload, int num_requests,
                                int max_concurrency) {
  Streams streams(target, workload.path());
  std::optional<Workload::Request> next;
  for (int num_sent = 0; num_sent < num_requests || streams.num_open() > 0;) {
    double wait_seconds = kLongestWaitSeconds;
    if (num_sent < num_requests && streams.num_open() < max_concurrency) {
      if (!next) next = workload.Next();
      wait_seconds = std::min(next->due_seconds.value_or(0) - streams.seconds(), wait_seconds);
      if (wait_seconds <= 0) {
        streams.Open(*std::exchange(next, std::nullopt));
        ++num_sent;
      }
    }
    streams.Advance(wait_seconds);
  }
  return std::move(streams.ended());
}

}  // namespace cistern
