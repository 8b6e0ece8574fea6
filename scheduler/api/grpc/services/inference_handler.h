#pragma once

#include <cstdint>
#include <utility>

#include "scheduler/api/grpc/call.h"
#include "scheduler/engine/services.h"

namespace cistern::grpc_api {

// A handler with work that is too slow for the server's thread.
class InferenceHandler : public Handler {
 public:
  InferenceHandler(Call& call, const Services& services) : Handler(call), services_(services) {}

 protected:
  const Services& services() const { return services_; }

  // Runs `work()` on an Intake thread, where it must not touch the handler, and then `use(result)`
  // on the server's thread. An error ends the call. Nothing more runs once the call has been
  // cancelled.
  template <typename Work, typename Use>
  void Offload(int64_t bytes, const Work& work, const Use& use) {
    services_.intake.Post(bytes, [this, mailbox = call().mailbox(), work, use] {
      if (mailbox.target_is_gone()) return;
      mailbox.Deliver(work(), [this, use](auto result) {
        result.ok() ? use(*std::move(result)) : call().Finish(result.status());
      });
    });
  }

 private:
  const Services& services_;
};

}  // namespace cistern::grpc_api
