#include "scheduler/api/grpc/parse_message.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>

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
using google::protobuf::io::CodedInputStream;

// On the wire, each value follows a tag: the field's number, and then three bits of wire type. The
// wire types left out here are for groups, which proto3 does not have.
constexpr uint32_t kWireTypeBits = 3;
enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

int FieldNumberOf(uint32_t tag) { return static_cast<int>(tag >> kWireTypeBits); }
WireType WireTypeOf(uint32_t tag) { return static_cast<WireType>(tag % (1U << kWireTypeBits)); }

WireType WireTypeOf(const FieldDescriptor& field) {
  switch (field.type()) {
    case FieldDescriptor::TYPE_DOUBLE:
    case FieldDescriptor::TYPE_FIXED64:
    case FieldDescriptor::TYPE_SFIXED64:
      return WireType::kFixed64;
    case FieldDescriptor::TYPE_FLOAT:
    case FieldDescriptor::TYPE_FIXED32:
    case FieldDescriptor::TYPE_SFIXED32:
      return WireType::kFixed32;
    case FieldDescriptor::TYPE_STRING:
    case FieldDescriptor::TYPE_BYTES:
    case FieldDescriptor::TYPE_MESSAGE:
      return WireType::kLengthDelimited;
    default:
      return WireType::kVarint;
  }
}

// Moves `input`, which reads `bytes`, past one value. Returns false if the value is malformed.
// Sets `payload` only for a length-delimited value.
bool ReadValue(CodedInputStream& input, std::string_view bytes, WireType wire_type,
               std::string_view& payload) {
  switch (wire_type) {
    case WireType::kVarint: {
      uint64_t value = 0;
      return input.ReadVarint64(&value);
    }
    case WireType::kFixed64:
      return input.Skip(sizeof(uint64_t));
    case WireType::kFixed32:
      return input.Skip(sizeof(uint32_t));
    case WireType::kLengthDelimited: {
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size)) return false;
      payload = bytes.substr(input.CurrentPosition(), size);
      return input.Skip(size);
    }
  }
  return false;
}

absl::Status Malformed(const Descriptor& type) {
  return Invalid("the message is not a valid {}", type.full_name());
}

// Checks the limits and the UTF-8 of an encoded message, without building it. No request type
// contains itself, which bounds the recursion.
class MessageChecker {
 public:
  // `prefix` is the path to the message, such as "chat.messages.".
  absl::Status CheckMessage(std::string_view bytes, const Descriptor& type,
                            const std::string& prefix) {
    CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                           static_cast<int>(bytes.size()));
    while (const uint32_t tag = input.ReadTag()) {
      std::string_view payload;
      if (FieldNumberOf(tag) == 0 || !ReadValue(input, bytes, WireTypeOf(tag), payload)) {
        return Malformed(type);
      }
      RETURN_IF_ERROR(CheckField(FieldFor(tag, type), payload, prefix));
    }
    return input.ConsumedEntireMessage() ? absl::OkStatus() : Malformed(type);
  }

  int64_t overhead_bytes() const {
    return num_numbers_ * kParsedNumberBytes + num_objects_ * kParsedObjectBytes +
           num_strings_ * kParsedStringBytes;
  }

 private:
  // Null if Protobuf would keep the value as an unknown field.
  static const FieldDescriptor* FieldFor(uint32_t tag, const Descriptor& type) {
    const FieldDescriptor* field = type.FindFieldByNumber(FieldNumberOf(tag));
    if (field == nullptr) return nullptr;
    const WireType found = WireTypeOf(tag);
    const bool is_packed = field->is_packable() && found == WireType::kLengthDelimited;
    return is_packed || found == WireTypeOf(*field) ? field : nullptr;
  }

  absl::Status CheckField(const FieldDescriptor* field, std::string_view payload,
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
    if (is_message) return CheckMessage(payload, *field->message_type(), name() + ".");
    if (field && field->type() == FieldDescriptor::TYPE_STRING) {
      ++num_strings_;
      if (!IsValidUtf8(payload)) return FieldError(name(), "is not valid UTF-8");
    }
    return absl::OkStatus();
  }

  static absl::Status TooMany(const std::string& field, int64_t limit, std::string_view what) {
    return absl::OutOfRangeError(
        fmt::format("{}: a message may hold at most {} {}", field, limit, what));
  }

  int64_t num_numbers_ = 0;
  int64_t num_objects_ = 0;
  int64_t num_strings_ = 0;
};

}  // namespace

absl::Status ParseMessage(std::string_view bytes, google::protobuf::Message& message,
                          int64_t* overhead_bytes) {
  const Descriptor& type = *message.GetDescriptor();
  MessageChecker checker;
  RETURN_IF_ERROR(checker.CheckMessage(bytes, type, ""));
  if (overhead_bytes != nullptr) *overhead_bytes = checker.overhead_bytes();
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return Malformed(type);
  return absl::OkStatus();
}

}  // namespace cistern::grpc_api
