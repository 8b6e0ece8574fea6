// Whatever a client sends, and however it is split, the gRPC library gets only whole, small frames
// and none of a message.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/check.h"
#include "scheduler/api/grpc/relay/frame_filter.h"

namespace cistern::grpc_api {
namespace {

// What the library gets.
std::string Filter(std::string_view frames, size_t piece_bytes) {
  FrameFilter::Shared shared;
  FrameFilter filter(1, shared, [] {});
  std::string_view preface = kClientPreface;
  filter.FromClient(preface);
  while (!frames.empty() && !filter.failed()) {
    std::string_view piece = frames.substr(0, piece_bytes);
    frames.remove_prefix(piece.size());
    filter.FromClient(piece);
    if (!piece.empty()) break;
  }
  CISTERN_CHECK(shared.num_unadmitted <= kMaxUnadmittedCalls);
  return filter.to_library().substr(kClientPreface.size());
}

void Check(std::string_view frames) {
  const std::string passed = Filter(frames, frames.size());
  CISTERN_CHECK(passed == Filter(frames, 3));
  FrameSplitter splitter;
  for (std::string_view rest = passed; !rest.empty();) {
    CISTERN_CHECK(splitter.ReadHeader(rest) && splitter.bytes_due() <= rest.size());
    const bool is_data = splitter.header().type == FrameType::kData;
    CISTERN_CHECK(splitter.payload_bytes() <= (is_data ? 0 : size_t{kMaxMetadataBytes} + 64));
    splitter.Skip(rest, splitter.bytes_due());
  }
}

}  // namespace
}  // namespace cistern::grpc_api

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::grpc_api::Check({reinterpret_cast<const char*>(data), size});
  return 0;
}
