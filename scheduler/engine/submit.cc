#include "scheduler/engine/submit.h"

#include <utility>

#include "common/field_error.h"

namespace cistern {

absl::StatusOr<Generation> Submit(const Services& services, RequestDraft draft, int64_t body_bytes,
                                  ReplyBytes reply_bytes, Generation::Listener listener) {
  RETURN_IF_ERROR(services.identity.Check(draft.model_identity));
  const auto field_names = std::exchange(draft.field_names, {});
  absl::StatusOr<ValidRequest> request =
      services.validator.ForBody(body_bytes).Validate(std::move(draft));
  if (!request.ok()) {
    absl::Status refusal = request.status();
    for (const auto& [ours, clients] : field_names) refusal = RenameField(refusal, ours, clients);
    return refusal;
  }
  const ReplySize reply = reply_bytes(*request);
  return services.engine.Enqueue(*std::move(request), reply, std::move(listener));
}

}  // namespace cistern
