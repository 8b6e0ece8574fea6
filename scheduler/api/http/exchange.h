// What a route's handler sees of HTTP: no socket, no framing.
#pragma once

#include <atomic>
#include <ctime>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/os/awake_clock.h"
#include "scheduler/api/http/http_memory.h"
#include "scheduler/api/security.h"
#include "scheduler/dialects/dialect.h"
#include "scheduler/dialects/http_error.h"
#include "scheduler/engine/services.h"
#include "scheduler/engine/telemetry/log.h"
#include "scheduler/json/writer.h"

namespace cistern {

inline constexpr std::string_view kJsonType = "application/json";
inline constexpr std::string_view kEventStreamType = "text/event-stream";

// What the requests of one server share.
struct RouteContext {
  RouteContext(const Services& all, const Security& guard, Log& server_log)
      : services(all), security(guard), log(server_log) {}

  const Services services;
  const Security& security;
  Log& log;
  AwakeClock clock;  // Only for the I/O thread.
  const std::time_t start_time = std::time(nullptr);
  ByteBudget scrapes{kScrapeBudgetBytes};
  std::atomic<bool> draining = false;
};

struct Body {
  Charge charge;
  std::string text;
};

// One request and its response. A handler is a ReplyCoroutine over this, and runs on the I/O
// thread, so it must never block. It sets the status before it writes anything.
struct Exchange {
  RouteContext& context;
  // Asks for the handler to be resumed. Any thread may call a copy, at any time.
  std::function<void()> wake;
  std::string path;
  const Dialect* dialect = nullptr;  // The route's, if it has one.
  std::string request_id;            // From X-Request-Id, and sent back in it.
  KeyId key = KeyId::kNone;
  Body body;
  absl::Status cut;  // Set just before the handler is destroyed, if the server cuts the client off.

  // Set by a handler while it waits to learn whether its stream is refused. The server clears it
  // and resumes the handler if the client would otherwise hear nothing for too long.
  bool holds_stream = false;

  int status = 200;
  std::string_view content_type = kJsonType;
  JsonWriter json;

  const Services& services() const { return context.services; }
};

inline ReplyCoroutine ReplyWithError(Exchange& exchange, HttpError error) {
  exchange.status = error.status;
  const auto write = exchange.dialect != nullptr ? exchange.dialect->write_error : WriteError;
  return write(exchange.json, std::move(error));
}

inline ReplyCoroutine ReplyWithError(Exchange& exchange, const absl::Status& status) {
  return ReplyWithError(exchange, ToHttpError(status));
}

// A result that another thread will give to a handler. If the client has left by then, this object
// is gone, and the result is destroyed on that other thread.
template <typename T>
class Pending {
  struct State {
    std::function<void()> wake;
    std::optional<absl::StatusOr<T>> result;
    std::atomic<bool> ready = false;
  };

 public:
  // The other thread's end. Dropping it unused gives UNAVAILABLE, so no handler waits for ever.
  class Promise {
   public:
    explicit Promise(std::weak_ptr<State> state) : state_(std::move(state)) {}
    Promise(const Promise&) = delete;
    Promise& operator=(const Promise&) = delete;
    ~Promise() {
      if (wanted()) Keep(absl::UnavailableError("the server is stopping"));
    }

    bool wanted() const { return !state_.expired(); }

    void Keep(absl::StatusOr<T> result) {
      const std::shared_ptr<State> state = std::exchange(state_, {}).lock();
      if (!state) return;
      state->result.emplace(std::move(result));
      state->ready = true;
      state->wake();
    }

   private:
    std::weak_ptr<State> state_;
  };

  explicit Pending(const Exchange& exchange) { state_->wake = exchange.wake; }

  // Call one of these, once.
  std::shared_ptr<Promise> promise() { return std::make_shared<Promise>(state_); }
  Engine::Reply<T> callback() {
    return [kept = promise()](absl::StatusOr<T> result) { kept->Keep(std::move(result)); };
  }

  bool ready() const { return state_->ready; }
  absl::StatusOr<T>& result() { return *state_->result; }

 private:
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Takes the exchange's body and calls `work(Body)` on an intake thread, unless the client has left.
template <typename T, typename Work>
Pending<T> OnIntake(Exchange& exchange, Work work) {
  Pending<T> pending(exchange);
  const auto body = std::make_shared<Body>(std::move(exchange.body));
  exchange.services().intake.Post(std::ssize(body->text),
                                  [body, work = std::move(work), promise = pending.promise()] {
                                    if (!promise->wanted()) return;
                                    absl::StatusOr<T> result = work(std::move(*body));
                                    promise->Keep(std::move(result));
                                  });
  return pending;
}

}  // namespace cistern
