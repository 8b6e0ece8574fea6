#pragma once

#include <cstdint>
#include <string_view>

#include "common/status.h"

namespace google::protobuf {
class Message;
}

namespace cistern::grpc_api {

// Parses a client's bytes, in no more memory than GrpcParseBytes allows. Protobuf alone would turn
// two bytes into an object a hundred times their size, and would refuse invalid UTF-8 without
// saying where it is. So this checks for both before it parses, and an error names the field.
//
// `overhead_bytes`, if given, is set to the most that the message holds beside its text.
absl::Status ParseMessage(std::string_view bytes, google::protobuf::Message& message,
                          int64_t* overhead_bytes = nullptr);

}  // namespace cistern::grpc_api
