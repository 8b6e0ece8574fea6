// Whatever a scheduler sends as a step's masks, those that the worker accepts leave each masked row
// a token to draw, and they survive being sent again.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/check.h"
#include "common/rpc/worker_codec.h"
#include "worker/runtime/range_checks.h"

namespace cistern {
namespace {

constexpr int kVocabSize = 40;

void Check(const worker::v1::StepMasks& message) {
  const StepPlan plan = {.step = StepId(1), .chunks = {{.masked = true}, {}, {.masked = true}}};
  StepMasks masks;
  if (!FromProto(message, masks).ok() || !CheckMasks(masks, plan, kVocabSize).ok()) return;
  CISTERN_CHECK(masks.masks.size() == 2);

  worker::v1::StepMasks resent;
  ToProto(masks, resent);
  StepMasks again;
  CISTERN_CHECK(FromProto(resent, again).ok() && resent.masks_size() <= message.masks_size());
  for (size_t i = 0; i < masks.masks.size(); ++i) {
    CISTERN_CHECK((masks.masks[i] == nullptr) == (again.masks[i] == nullptr));
    if (masks.masks[i] == nullptr) continue;
    const std::vector<uint32_t>& words = *masks.masks[i];
    CISTERN_CHECK(words == *again.masks[i]);
    CISTERN_CHECK(words.size() == 2 && (words[0] != 0 || (words[1] & 0xFFU) != 0));
  }
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::worker::v1::StepMasks message;
  if (message.ParseFromArray(data, static_cast<int>(size))) cistern::Check(message);
  return 0;
}
