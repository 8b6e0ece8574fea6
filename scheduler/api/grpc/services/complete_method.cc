#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "scheduler/api/grpc/reply_codec.h"
#include "scheduler/api/grpc/request_codec.h"
#include "scheduler/api/grpc/services/generation_handler.h"
#include "scheduler/api/grpc/services/methods.h"

namespace cistern::grpc_api {
namespace {

class Complete final : public WholeReplyHandler {
 public:
  Complete(Call& call, const Services& services)
      : WholeReplyHandler(call, services, DecodeCompleteRequest, ExpectedCompleteSize) {}

 private:
  void Reply(const std::shared_ptr<Generation>& generation) override {
    Offload(
        ExpectedCompleteBytes(*generation),
        [generation] { return absl::StatusOr<CompleteText>(MeasureCompleteText(*generation)); },
        [this, generation](CompleteText text) { ChargeAndEncode(generation, text); });
  }

  // Waiting for the results' budget could deadlock, as every waiter holds some of it. The bodies'
  // budget always drains, so finished work waits for that one instead of being refused.
  void ChargeAndEncode(const std::shared_ptr<Generation>& generation, CompleteText text) {
    const auto encode = [this, held = std::weak_ptr(generation), text](Charge charge) {
      Encode(held.lock(), text, std::move(charge));
    };
    absl::StatusOr<Charge> charge = services().memory.ChargeResults(text.uncharged_bytes);
    if (charge.ok()) {
      encode(*std::move(charge));
    } else if (text.uncharged_bytes <= services().memory.bodies().max_charge_bytes()) {
      waiter_ = services().memory.bodies().ChargeWhenFree(
          text.uncharged_bytes, [mailbox = call().mailbox(), encode](Charge lent) {
            mailbox.Deliver(std::move(lent), encode);
          });
    } else {
      call().Finish(charge.status());
    }
  }

  void Encode(const std::shared_ptr<Generation>& generation, CompleteText text, Charge charge) {
    charge_ = std::make_shared<Charge>(std::move(charge));
    Offload(
        ExpectedCompleteBytes(*generation) + text.uncharged_bytes,
        // The work keeps the charge too, as the call can be cancelled while it runs.
        [generation, text, charge = charge_] {
          return absl::StatusOr<std::string>(EncodeCompleteResponse(*generation, text));
        },
        [this](std::string bytes) { call().FinishWith(std::move(bytes)); });
  }

  ChargeWaiter waiter_;
  std::shared_ptr<Charge> charge_;
};

}  // namespace

Method CompleteMethod(const Services& services) {
  return MethodOf<Complete>("/cistern.v1.InferenceService/Complete", CallKind::kInference,
                            services);
}

}  // namespace cistern::grpc_api
