#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/dialects/http_error.h"
#include "scheduler/dialects/openai/reply.h"

namespace cistern {

// A signal is an OK reason to shut down, but leaves a job unfinished.
inline absl::Status AsInterruption(const absl::Status& shutdown_reason) {
  return shutdown_reason.ok() ? absl::CancelledError("interrupted") : shutdown_reason;
}

// One try at a row's request. Dropping it cancels it.
class Attempt {
 public:
  struct Answer {
    std::optional<HttpError> error;  // The row's own fault. If unset, there is a reply to read.
    Usage usage;
  };

  virtual ~Attempt() = default;

  // Call it once, after the attempt has ended. A failure says nothing of the row: it is retryable,
  // or else the end of the job.
  virtual absl::StatusOr<Answer> TakeAnswer() = 0;

  // The next part of the reply's JSON, and at last an empty string.
  virtual absl::StatusOr<std::string> NextPiece() = 0;
};

// What runs a job's rows: a model in this process, or a server. It must outlive its attempts, and
// one thread uses it and them.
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

  // Before the first Start. It can take as long as loading the model does.
  virtual absl::Status Begin() { return absl::OkStatus(); }

  // `on_end` is called once, on any thread, perhaps before this returns or after the attempt is
  // dropped. A refusal that is not retryable is the row's own fault.
  virtual absl::StatusOr<std::unique_ptr<Attempt>> Start(std::string_view url,
                                                         std::string_view body,
                                                         std::function<void()> on_end) = 0;

  // For when no attempt has ended for a while. Fails, within seconds, if nothing is answering.
  virtual absl::Status Probe() { return absl::OkStatus(); }

  // False while so many replies are unread that no new row should start.
  virtual bool has_room() const { return true; }

  // Once every attempt has been dropped. Returns a line for the summary, or nothing.
  virtual absl::StatusOr<std::string> Finish() { return ""; }
};

}  // namespace cistern
