// The gRPC server's own bounds, and what they let it hold outside RequestMemory.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "common/serving_limits.h"
#include "common/units.h"

namespace cistern {

// What a client may send on a call before the server starts to read it.
inline constexpr int64_t kStreamWindowBytes = 4 * kKiB;

// gRPC and the relay read their local sockets in pieces of at most this size.
inline constexpr int64_t kSocketReadBytes = 4 * kKiB;

// The limit is gRPC's own default. It also bounds a call's headers as they are sent, which is less.
inline constexpr int64_t kMaxMetadataBytes = 8 * kKiB;
inline constexpr int kMaxMetadataEntries = 32;  // Each costs gRPC four times what it counts.

// A call with more metadata than this counts as two against the limit on calls.
inline constexpr int64_t kMetadataBytesPerCall = 4 * kKiB;

// Once the library has this many calls that have no slot yet, each connection may add only one.
inline constexpr int kMaxUnadmittedCalls = 16;

// An overdraft is up to 64 KiB that a client sent, beyond its calls' windows, before it had read
// our settings. The plan covers eight. Each further one counts as two calls against the limit.
constexpr int CallsForOverdrafts(int num_overdrafts) { return 2 * std::max(0, num_overdrafts - 8); }

// How long a call must have waited for its client before a new call may take its slot.
inline constexpr std::chrono::milliseconds kMinPauseToGiveWay(1000);

// A connection has the client's socket, and both ends of the local one to the library.
inline constexpr int64_t kGrpcConnectionDescriptors = 3;
inline constexpr int64_t kRelayKernelBytes = 40 * kKiB;

// Health, reflection, admin and the other calls that carry no prompt are control calls. They have
// slots of their own: one for each connection's health watch, and some to spare.
inline constexpr int64_t kMaxControlMessageBytes = 4 * kKiB;
constexpr int MaxControlCalls(const ServingLimits& limits) {
  return limits.max_grpc_connections + 32;
}

// Parsing inflates these many times over, so they are counted first.
inline constexpr int64_t kMaxListedNumbers = 1 << 20;
inline constexpr int64_t kMaxListedObjects = 10'000;  // Messages, strings and unknown fields.
inline constexpr int64_t kMaxTemplateKwargsBytes = 32 * kKiB;

// As measured: a connection takes 17 KiB, and a call takes up to this much when it has
// kMetadataBytesPerCall of metadata and a full window.
inline constexpr int64_t kGrpcCallBytes = 30 * kKiB;

// For the parts of frames that connections hold while they wait for a peer.
constexpr int64_t RelayHeldBytes(const ServingLimits& limits) {
  return (limits.max_grpc_calls + MaxControlCalls(limits)) * (3 * kKiB);
}

// The total with every limit reached, including the overdrafts and the calls that have no slot yet.
constexpr int64_t GrpcMemoryBytes(const ServingLimits& limits) {
  return (limits.max_grpc_calls + MaxControlCalls(limits)) * kGrpcCallBytes +
         limits.max_grpc_connections * (17 * kKiB) + RelayHeldBytes(limits) + kMiB;
}

// What TLS adds: every connection in a handshake, and an allowance for costly handshakes that grows
// with the limit on calls.
constexpr int64_t GrpcTlsBytes(const ServingLimits& limits) {
  return limits.max_grpc_connections * (160 * kKiB) +
         (limits.max_grpc_calls + MaxControlCalls(limits)) * (8 * kKiB) + 2 * kMiB;
}

// What a parsed message holds beside its text, with the allocator's overhead. A number may be in a
// list that has just doubled, or be copied to a wider one.
inline constexpr int64_t kParsedNumberBytes = 12;
inline constexpr int64_t kParsedObjectBytes = 128;
inline constexpr int64_t kParsedStringBytes = 64;

// The most working memory that parsing a message of this size into a RequestDraft takes, the draft
// included and the message not. A chat is made by ChatBuilder, which counts the parsed message too.
constexpr int64_t GrpcParseBytes(int64_t body_bytes) {
  constexpr int64_t kEntryBytes = 550;  // An object with six strings, and its place in a list.
  const int64_t parsed_bytes = body_bytes +
                               (kParsedNumberBytes - 1) * std::min(body_bytes, kMaxListedNumbers) +
                               kEntryBytes * std::min(body_bytes / 2, kMaxListedObjects);
  return std::max(parsed_bytes, 2 * body_bytes + 4352 * kKiB);
}

}  // namespace cistern
