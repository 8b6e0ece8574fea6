#include "scheduler/batch/job_fault.h"

#include "scheduler/api/batch_request.h"
#include "scheduler/engine/request/reply_check.h"

namespace cistern {
namespace {

constexpr int kMaxConsecutiveServerErrors = 9;

}  // namespace

absl::Status CheckForJobFault(const Row& row, const SuccessHistory& earlier,
                              const Runner::Model& model) {
  if (!row.error) return absl::OkStatus();
  // A name that worked before stops working if the job is resumed, or its server restarted, without
  // --served-model-name.
  if (row.error->code == "model_not_found" && (!earlier.any || row.model == earlier.model)) {
    return Invalid(
        "{} names the model {} ({}). Run the model with --served-model-name {}, or take `model` "
        "out of the rows that have no answer yet",
        row.location, row.model, row.error->message, row.model);
  }
  // After a row has succeeded, --chat-template is no remedy: it changes the model's identity, so
  // the output could not be resumed.
  if (row.url == kChatCompletionsUrl && row.error->param == "messages" &&
      !model.has_chat_template && !earlier.any) {
    return Invalid(
        "{} is a chat, and {} has no chat template. Give the rows a \"prompt\" in place of "
        "\"messages\", or run the model with --chat-template",
        row.location, model.name);
  }
  if (row.error->message.ends_with(kNoGrammarMemory)) {
    return Invalid("{}: {}", row.location, row.error->message);
  }
  return absl::OkStatus();
}

bool HasServerError(const Row& row) { return row.error && row.error->status >= 500; }

absl::Status CheckServerErrors(const Row& first, int64_t num_consecutive) {
  if (num_consecutive <= kMaxConsecutiveServerErrors) return absl::OkStatus();
  return Invalid(
      "{} consecutive rows failed in the model, starting at {}: {}. Check the weights, --dtype and "
      "the workers' log, or take those rows out if they are the cause",
      num_consecutive, first.location, first.error->message);
}

}  // namespace cistern
