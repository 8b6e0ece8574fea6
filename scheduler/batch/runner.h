#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/dialects/http_error.h"
#include "scheduler/dialects/usage.h"

namespace cistern {

// A signal shuts a server down with an OK status. For a job it is an error, as rows are left.
inline absl::Status AsInterruption(const absl::Status& shutdown_reason) {
  return shutdown_reason.ok() ? absl::CancelledError("interrupted") : shutdown_reason;
}

// One try at a row's request. Destroying it cancels the request.
class Attempt {
 public:
  struct Answer {
    std::optional<HttpError> error;  // The row's own fault. If unset, there is a reply to read.
    Usage usage;
  };

  virtual ~Attempt() = default;

  // Call it once, after the attempt has ended. A failed status is never the row's fault: the row
  // is retried if the status is retryable, and otherwise the job ends.
  virtual absl::StatusOr<Answer> TakeAnswer() = 0;

  // The next part of the reply's JSON, or an empty string at its end.
  virtual absl::StatusOr<std::string> NextPiece() = 0;
};

// Runs a job's rows, on a model in this process or on a server. It must outlive its attempts. Only
// one thread may use a runner and its attempts.
class Runner {
 public:
  struct Model {
    std::string name;
    std::string fingerprint;  // Made from a sample of the weights.
    std::string identity;     // Made from all of them. Set by Begin.
    bool has_chat_template = false;
    int64_t max_request_bytes = 0;
    int max_num_seqs = 0;
  };

  virtual ~Runner() = default;

  virtual const Model& model() const = 0;

  // Call it before the first Start. It waits for the model to load.
  virtual absl::Status Begin() { return absl::OkStatus(); }

  // `on_end` is called once, on any thread, perhaps before this returns or after the attempt is
  // destroyed. A refusal that is not retryable is the row's own fault.
  virtual absl::StatusOr<std::unique_ptr<Attempt>> Start(std::string_view url,
                                                         std::string_view body,
                                                         std::function<void()> on_end) = 0;

  // Checks that the server still responds. If it does not, this fails within seconds.
  virtual absl::Status Probe() { return absl::OkStatus(); }

  // False while so many replies are unread that no new row should start.
  virtual bool can_buffer_replies() const { return true; }

  // Call it once every attempt is destroyed. Returns a line for the summary, or an empty string.
  virtual absl::StatusOr<std::string> Finish() { return ""; }
};

}  // namespace cistern
