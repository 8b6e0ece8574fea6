#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "scheduler/api/http/exchange.h"
#include "scheduler/api/http/request_parser.h"
#include "scheduler/api/http/routes.h"
#include "scheduler/api/read_pace.h"
#include "scheduler/api/socket.h"
#include "scheduler/engine/request/upload_pace.h"

namespace cistern {

// One client's requests, one after another. It never blocks and does a bounded amount of work at a
// time: its owner waits for what `need()` names, then calls Advance. Destroying it closes the
// socket and cancels its request. Only the I/O thread may use it.
class Connection {
 public:
  using TimePoint = AwakeClock::TimePoint;

  enum class Need : uint8_t {
    kReadable,
    kWritable,
    kWake,  // A call of `wake`. If the client hangs up first, destroy the connection.
    kClose,
  };

  // A request with a body takes one of `body_slots` until its reply ends. If none is free, it is
  // refused.
  Connection(Socket socket, RouteContext& context, ByteBudget& body_slots,
             std::function<void()> wake);

  Need need() const;
  void Advance();

  // What other clients need now, and a stalled one may be holding.
  struct Shortage {
    bool body_slots = false;
    bool memory = false;  // Request memory; or the KV pool, which a sleep is waiting to give back.
  };

  // Gives up on a client that has stalled, and keeps a quiet stream alive.
  void OnTick(Shortage shortage);

  // When this connection last became idle, meaning that it holds no body slot and is not replying.
  // Unset while it is busy.
  std::optional<TimePoint> idle_since() const;

  // Whether the client has acknowledged all that was written.
  bool delivered() const { return socket_.delivered(); }

  // Closes the connection so that another can open, and frees what the kernel holds for it.
  void Evict();

  bool replying() const { return state_ == State::kReplying || state_ == State::kFlushing; }

  // Whether the client is yet to get all of the reply to a request with a body.
  bool is_owed_reply() const;

  int descriptor() const { return socket_.descriptor(); }

 private:
  enum class State : uint8_t {
    kShakingHands,
    kReadingHead,
    // The start of a body, before it is charged. A sender that stalls here holds no body memory.
    kReadingFirstBytes,
    kWaitingForCharge,
    kReadingBody,
    kReplying,
    kFlushing,   // The reply's last piece.
    kLingering,  // Closing with input unread would reset the connection, and could lose the reply.
    kClosed,
  };

  // The request under way, from its head to the last piece of its reply.
  struct Request {
    explicit Request(RouteContext& context) : exchange{.context = context} {}

    const Route* route = nullptr;
    std::optional<Charge> body_slot;
    Charge read_ahead;  // For the start of a chunked body, until the body is charged.
    std::optional<Pending<Charge>> pending_charge;
    ChargeWaiter place_in_line;
    std::optional<UploadPace> upload_pace;  // Set once the body is charged.
    int64_t body_bytes_at_deadline = 0;     // When the body was last given more time.
    std::string cors_headers;
    Exchange exchange;
    ReplyCoroutine reply;
    bool head_sent = false;
    bool chunked = false;
  };

  void Enter(State state);
  void ShakeHands();
  void ReadHead();
  void BeginRequest();
  std::optional<HttpError> TakeBodySlot();
  void AskForBody(State state);
  void ReadFirstBytes();
  bool TryReadAhead();
  void WaitForCharge();
  void TakeCharge();
  void ReadBody();
  void Receive(std::string* body);
  void ParseInput(std::string* body);
  void Refuse(HttpError error);
  void WritePiece();
  std::string ChooseFraming(std::optional<size_t> content_bytes);
  void AddToBody(std::string_view piece);
  void EndRequest();
  void Linger();
  bool Flush();

  // connection_deadlines.cc
  void NoteUpload(size_t num_bytes);
  void CheckSender(TimePoint now, Shortage shortage);
  bool UploadMustGiveWay(TimePoint now, Shortage shortage) const;
  void CheckReader(TimePoint now, Shortage shortage);
  void KeepStreamAlive(TimePoint now);

  const ServingLimits& limits() const { return context_.services.limits; }

  Socket socket_;
  RouteContext& context_;
  ByteBudget& body_slots_;
  const std::function<void()> wake_;

  State state_ = State::kShakingHands;
  TimePoint since_ = context_.clock.Now();  // When the client was last given something to do.
  // When body bytes last came. The first kFirstBodyBytes count only once they are all there.
  TimePoint last_read_ = since_;
  TimePoint last_write_ = since_;
  TimePoint next_pace_check_;
  ReadPace read_pace_{limits().stall_timeout};
  bool has_work_ = false;  // Advance would get further with no more input.
  bool has_served_ = false;
  bool had_body_slot_ = false;
  std::string unparsed_;
  std::string unsent_;
  std::optional<RequestParser> parser_;
  std::optional<Request> request_;
};

}  // namespace cistern
