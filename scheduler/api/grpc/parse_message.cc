#include "scheduler/api/grpc/parse_message.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "common/field_error.h"
#include "common/utf8.h"
#include "scheduler/api/grpc/grpc_memory.h"

namespace cistern::grpc_api {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Wire = google::protobuf::internal::WireFormatLite;

absl::Status Malformed(const Descriptor& type) {
  return Invalid("the message is not a valid {}", type.full_name());
}

// Walks a message's bytes and builds nothing. No request type contains itself, which bounds the
// recursion.
class Survey {
 public:
  // `prefix` is the path to the message, such as "chat.messages.".
  absl::Status Message(std::string_view bytes, const Descriptor& type, const std::string& prefix) {
    google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                 static_cast<int>(bytes.size()));
    while (const uint32_t tag = input.ReadTag()) {
      const Wire::WireType wire_type = Wire::GetTagWireType(tag);
      std::string_view payload;
      if (wire_type == Wire::WIRETYPE_LENGTH_DELIMITED) {
        int size = 0;
        if (!input.ReadVarintSizeAsInt(&size)) return Malformed(type);
        payload = bytes.substr(input.CurrentPosition(), size);
        if (!input.Skip(size)) return Malformed(type);
      } else if (wire_type == Wire::WIRETYPE_START_GROUP || !Wire::SkipField(&input, tag)) {
        return Malformed(type);
      }
      RETURN_IF_ERROR(Field(FieldFor(tag, type), payload, prefix));
    }
    return input.ConsumedEntireMessage() ? absl::OkStatus() : Malformed(type);
  }

 private:
  // Null if Protobuf would keep the value as an unknown field.
  static const FieldDescriptor* FieldFor(uint32_t tag, const Descriptor& type) {
    const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field == nullptr) return nullptr;
    const Wire::WireType found = Wire::GetTagWireType(tag);
    const bool packed = field->is_packable() && found == Wire::WIRETYPE_LENGTH_DELIMITED;
    const auto declared = Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field->type()));
    return packed || found == declared ? field : nullptr;
  }

  absl::Status Field(const FieldDescriptor* field, std::string_view payload,
                     const std::string& prefix) {
    const auto name = [&] { return prefix + (field ? field->name() : "(unknown fields)"); };
    if (field && field->is_packable()) {
      // Every list of numbers holds varints, each of which ends in a byte without the top bit.
      const auto ends_number = [](char byte) { return (byte & 0x80) == 0; };
      num_numbers_ += std::max<int64_t>(1, std::ranges::count_if(payload, ends_number));
      if (num_numbers_ > kMaxListedNumbers) return TooMany(name(), kMaxListedNumbers, "token ids");
      return absl::OkStatus();
    }
    const bool is_message = field && field->message_type();
    if ((!field || is_message || field->is_repeated()) && ++num_objects_ > kMaxListedObjects) {
      return TooMany(name(), kMaxListedObjects, "list entries");
    }
    if (is_message) return Message(payload, *field->message_type(), name() + ".");
    if (field && field->type() == FieldDescriptor::TYPE_STRING && !IsValidUtf8(payload)) {
      return FieldError(name(), "is not valid UTF-8");
    }
    return absl::OkStatus();
  }

  static absl::Status TooMany(const std::string& field, int64_t limit, std::string_view what) {
    return absl::OutOfRangeError(
        fmt::format("{}: a message may hold at most {} {}", field, limit, what));
  }

  int64_t num_numbers_ = 0;
  int64_t num_objects_ = 0;
};

}  // namespace

absl::Status ParseMessage(std::string_view bytes, google::protobuf::Message& message) {
  const Descriptor& type = *message.GetDescriptor();
  RETURN_IF_ERROR(Survey().Message(bytes, type, ""));
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return Malformed(type);
  return absl::OkStatus();
}

}  // namespace cistern::grpc_api
