#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "scheduler/api/http/exchange.h"
#include "scheduler/api/http/request_parser.h"
#include "scheduler/api/http/routes.h"
#include "scheduler/api/http/socket.h"

namespace cistern {

// One client's requests, one after another. It never blocks and does a bounded amount of work at a
// time: its owner waits for what `need()` names, then calls Advance. Destroying it closes the
// socket and cancels its request. Only the I/O thread may use it.
class Connection {
 public:
  using Clock = std::chrono::steady_clock;

  enum class Need : uint8_t {
    kReadable,
    kWritable,
    kWake,  // A call of `wake`. If the client hangs up first, destroy the connection.
    kClose,
  };

  // A request with a body takes one of `seats` until its reply ends, or is refused.
  Connection(Socket socket, RouteContext& context, ByteBudget& seats, std::function<void()> wake);

  Need need() const;
  void Advance();

  // Gives up on a client that has stalled.
  void CheckDeadline(Clock::time_point now);

  // Since when it has had no request, or only part of a handshake or a head. Unset while it has
  // one.
  std::optional<Clock::time_point> idle_since() const;

  bool replying() const { return state_ == State::kReplying || state_ == State::kFlushing; }

  // Whether the client is yet to get all of the reply to a request with a body.
  bool is_owed_reply() const;

  int descriptor() const { return socket_.descriptor(); }

 private:
  enum class State : uint8_t {
    kShakingHands,
    kReadingHead,
    kWaitingForRoom,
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
    std::optional<Charge> seat;
    std::optional<Pending<Charge>> room;
    ChargeWaiter place_in_line;
    Exchange exchange;
    Writing reply;
    bool head_sent = false;
    bool chunked = false;
  };

  void Enter(State state);
  void ShakeHands();
  void ReadHead();
  void BeginRequest();
  std::optional<HttpError> Admit();
  absl::StatusOr<KeyId> Authorize(const Route& route);
  void WaitForRoom();
  void TakeRoom();
  void ReadBody();
  void Receive(std::string* body);
  void ParseInput(std::string* body);
  void Refuse(HttpError error);
  void WritePiece();
  std::string ResponseHead(std::optional<size_t> content_bytes);
  void EndRequest();
  void Linger();
  bool Flush();

  Socket socket_;
  RouteContext& context_;
  ByteBudget& seats_;
  const std::function<void()> wake_;

  State state_ = State::kShakingHands;
  Clock::time_point since_ = Clock::now();  // When the client was last given something to do.
  bool has_work_ = false;                   // Advance would get further with no more input.
  bool has_served_ = false;
  bool had_seat_ = false;
  std::string unparsed_;
  std::string unsent_;
  std::optional<RequestParser> parser_;
  std::optional<Request> request_;
};

}  // namespace cistern
