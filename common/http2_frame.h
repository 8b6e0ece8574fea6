// The headers of HTTP/2's frames (RFC 9113, section 4.1).
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace cistern {

inline constexpr std::string_view kClientPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
inline constexpr size_t kFrameHeaderBytes = 9;

enum class FrameType : uint8_t {
  kData = 0,
  kHeaders = 1,
  kPriority = 2,
  kResetStream = 3,
  kSettings = 4,
  kPushPromise = 5,
  kPing = 6,
  kGoAway = 7,
  kWindowUpdate = 8,
  kContinuation = 9,
};

inline constexpr uint8_t kEndStreamFlag = 0x01;
inline constexpr uint8_t kAckFlag = 0x01;
inline constexpr uint8_t kEndHeadersFlag = 0x04;
inline constexpr uint8_t kPaddedFlag = 0x08;
inline constexpr uint8_t kPriorityFlag = 0x20;

struct FrameHeader {
  FrameType type = FrameType::kData;
  uint8_t flags = 0;
  uint32_t stream = 0;

  bool has(uint8_t flag) const { return (flags & flag) != 0; }
};

inline uint32_t FromBigEndian(std::string_view bytes) {
  uint32_t number = 0;
  for (const char byte : bytes) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

inline std::string ToBigEndian(uint32_t number) {
  return {static_cast<char>(number >> 24), static_cast<char>(number >> 16),
          static_cast<char>(number >> 8), static_cast<char>(number)};
}

inline void AppendFrame(const FrameHeader& header, std::string_view payload, std::string& output) {
  output += ToBigEndian(static_cast<uint32_t>(payload.size())).substr(1);
  output += static_cast<char>(header.type);
  output += static_cast<char>(header.flags);
  output += ToBigEndian(header.stream);
  output += payload;
}

// Follows the frames in bytes that come in pieces of any size. It keeps no payload.
class FrameSplitter {
 public:
  // Takes what is missing of a header from `input`. True once the header is whole.
  bool ReadHeader(std::string_view& input) {
    if (num_header_bytes_ == kFrameHeaderBytes) return true;
    const size_t size =
        input.copy(&bytes_[num_header_bytes_], kFrameHeaderBytes - num_header_bytes_);
    input.remove_prefix(size);
    num_header_bytes_ += size;
    if (num_header_bytes_ < kFrameHeaderBytes) return false;
    const std::string_view bytes(bytes_.data(), bytes_.size());
    header_ = {.type = static_cast<FrameType>(bytes[3]),
               .flags = static_cast<uint8_t>(bytes[4]),
               .stream = FromBigEndian(bytes.substr(5)) & 0x7fff'ffff};
    bytes_due_ = payload_bytes_ = FromBigEndian(bytes.substr(0, 3));
    return true;
  }

  // Drops `size` bytes of the payload from `input`. True if the frame ends there.
  bool Skip(std::string_view& input, size_t size) {
    input.remove_prefix(size);
    bytes_due_ -= size;
    if (bytes_due_ == 0) num_header_bytes_ = 0;
    return bytes_due_ == 0;
  }

  // The latest complete header.
  const FrameHeader& header() const { return header_; }
  size_t payload_bytes() const { return payload_bytes_; }
  size_t bytes_due() const { return bytes_due_; }

  bool between_frames() const { return num_header_bytes_ == 0; }

 private:
  std::array<char, kFrameHeaderBytes> bytes_{};
  size_t num_header_bytes_ = 0;
  FrameHeader header_;
  size_t payload_bytes_ = 0;
  size_t bytes_due_ = 0;
};

}  // namespace cistern
