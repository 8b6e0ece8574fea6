// Any bytes are a request or are refused, no chat forges a turn, and a refusal's details are a
// message that fits the trailers.
#include <google/protobuf/unknown_field_set.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <variant>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/api/grpc/error_details.h"
#include "scheduler/api/grpc/request_codec.h"
#include "tests/fuzz/chat_check.h"

namespace cistern::grpc_api {
namespace {

void CheckDetails(const absl::Status& refusal) {
  const grpc::Status sent = WithDetails(refusal);
  CISTERN_CHECK(IsValidUtf8(sent.error_message()) && sent.error_details().size() < 3000);
  CISTERN_CHECK(google::protobuf::UnknownFieldSet().ParseFromString(sent.error_details()));
}

void Fuzz(std::string_view bytes) {
  for (const auto decode : {DecodeGenerateRequest, DecodeScoreRequest, DecodeTokenizeRequest}) {
    const absl::StatusOr<RequestDraft> draft = decode(bytes);
    if (!draft.ok()) {
      CISTERN_CHECK(absl::IsInvalidArgument(draft.status()) || absl::IsOutOfRange(draft.status()));
      CheckDetails(draft.status());
    } else if (const auto* chat = std::get_if<Chat>(&draft->prompts.front())) {
      CheckChat(*chat);
    }
  }
}

}  // namespace
}  // namespace cistern::grpc_api

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::grpc_api::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
