#pragma once

#include <string_view>

#include "common/status.h"

namespace google::protobuf {
class Message;
}

namespace cistern::grpc_api {

// Parses a client's bytes, in no more memory than GrpcParseBytes allows. Protobuf alone would turn
// two bytes into an object a hundred times their size, and would refuse invalid UTF-8 without
// saying where it is. So this checks for both before it parses, and an error names the field.
absl::Status ParseMessage(std::string_view bytes, google::protobuf::Message& message);

}  // namespace cistern::grpc_api
