#include <optional>
#include <string>

#include "scheduler/api/http/routes.h"
#include "scheduler/dialects/status_json.h"

namespace cistern {
namespace {

// Waits for the engine's answer, and replies with `write(json, result)`.
template <typename T, typename Write>
ReplyCoroutine ReplyWhenReady(Exchange& exchange, Pending<T> pending, Write write) {
  while (!pending.ready()) co_yield Progress::kWaiting;
  if (pending.result().ok()) {
    write(exchange.json.BeginObject(), *pending.result());
    exchange.json.EndObject();
  } else {
    co_yield ReplyWithError(exchange, pending.result().status());
  }
}

template <typename T, typename Write>
ReplyCoroutine Ask(Exchange& exchange, void (Engine::*ask)(Engine::Reply<T>), Write write) {
  Pending<T> pending(exchange);
  (exchange.services().engine.*ask)(pending.callback());
  return ReplyWhenReady(exchange, std::move(pending), write);
}

// Scrapes have a budget of their own, so that they are answered when request memory is full. If
// scrapers that do not read have filled that budget, a scrape is charged to request memory.
absl::StatusOr<Charge> ChargeScrape(RouteContext& context, int64_t bytes) {
  if (std::optional<Charge> charge = context.scrapes.TryCharge(bytes)) return *std::move(charge);
  return context.services.memory.ChargeResults(bytes);
}

}  // namespace

ReplyCoroutine ServeHealth(Exchange& exchange) {
  const ServerState state = exchange.services().engine.state();
  exchange.json.BeginObject().Key("state").String(NameOf(state)).EndObject();
  return {};
}

ReplyCoroutine ServeReady(Exchange& exchange) {
  const ServerState state = exchange.services().engine.state();
  if (state != ServerState::kServing) exchange.status = 503;
  exchange.json.BeginObject().Key("state").String(NameOf(state)).EndObject();
  return {};
}

ReplyCoroutine ServeMetrics(Exchange& exchange) {
  const std::string text = exchange.services().metrics.Scrape();
  const absl::StatusOr<Charge> charge =
      ChargeScrape(exchange.context, static_cast<int64_t>(text.capacity()));
  if (!charge.ok()) {
    co_yield ReplyWithError(exchange, charge.status());
    co_return;
  }
  exchange.content_type = "text/plain; version=0.0.4; charset=utf-8";
  for (size_t offset = 0; offset < text.size(); offset += kPieceBytes) {
    if (offset > 0) co_yield Progress::kMore;
    exchange.json.Raw(std::string_view(text).substr(offset, kPieceBytes));
  }
}

ReplyCoroutine ServeStatus(Exchange& exchange) {
  return Ask(exchange, &Engine::GetStatus, WriteStatus);
}

ReplyCoroutine ServeFlushCache(Exchange& exchange) {
  return Ask(exchange, &Engine::FlushCache, [](JsonWriter& json, const Flushed& flushed) {
    json.Key("freed_blocks").Int(flushed.num_blocks);
  });
}

ReplyCoroutine ServeSleep(Exchange& exchange) {
  Pending<int64_t> pending(exchange);
  // If the client leaves, this coroutine is destroyed, which calls the sleep off.
  const Engine::Hold hold = exchange.services().engine.BeginSleep(pending.callback());
  co_yield ReplyWhenReady(exchange, std::move(pending), [](JsonWriter& json, int64_t bytes) {
    json.Key("freed_bytes").Int(bytes);
  });
}

ReplyCoroutine ServeWakeUp(Exchange& exchange) {
  return Ask(exchange, &Engine::Wake,
             [](JsonWriter& json, int64_t bytes) { json.Key("taken_bytes").Int(bytes); });
}

}  // namespace cistern
