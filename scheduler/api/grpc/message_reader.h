#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "common/os/awake_clock.h"
#include "common/serving_limits.h"
#include "common/status.h"
#include "scheduler/api/grpc/call.h"
#include "scheduler/api/grpc/relay/upload.h"
#include "scheduler/engine/request/upload_pace.h"

namespace cistern::grpc_api {

// Takes one message from a call's Upload. The message's prefix gives its size, so one that is too
// large is refused before it is sent. An inference call's message is charged for that size once its
// first bytes have come, and only then may the client send the rest. Not thread-safe.
class MessageReader : public std::enable_shared_from_this<MessageReader> {
 public:
  struct Shared {
    std::shared_ptr<Inbox> inbox;
    ByteBudget& bodies;
    const ServingLimits& limits;
    AwakeClock& clock;
  };

  // The message; null if the client has no more; or why the call must end.
  using Result = absl::StatusOr<std::shared_ptr<Body>>;

  // Both references must outlive it.
  MessageReader(const Shared& shared, Upload& upload, CallKind kind);
  MessageReader(const MessageReader&) = delete;
  MessageReader& operator=(const MessageReader&) = delete;
  ~MessageReader();

  // Call it at first, and whenever the upload notifies, until it has a result.
  std::optional<Result> Advance();

  // DEADLINE_EXCEEDED once the client has been too slow.
  absl::Status CheckPace(Clock::time_point now) const;

  // Whether an earlier message on the same connection must be read first.
  bool behind_another() const;

 private:
  enum class State : uint8_t { kStarting, kInLine, kWaitingForCharge, kReading };

  absl::Status ReadPrefix();
  void NoteInput();
  void AskForCharge();
  void StartReading();
  std::shared_ptr<Body> TakeMessage();

  const Shared& shared_;
  Upload& upload_;
  const CallKind kind_;

  State state_ = State::kStarting;
  std::optional<int64_t> message_bytes_;  // Known once the prefix has come.
  ChargeWaiter waiter_;
  Charge charge_;
  std::optional<UploadPace> pace_;

  int64_t bytes_seen_ = 0;
  int64_t bytes_at_deadline_ = 0;
  Clock::time_point deadline_;
};

}  // namespace cistern::grpc_api
