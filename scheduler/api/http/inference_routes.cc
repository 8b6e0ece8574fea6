// Serves a request in any dialect, as a stream or as a whole reply.
#include <absl/cleanup/cleanup.h>

#include <optional>
#include <string>
#include <utility>

#include "scheduler/api/http/routes.h"
#include "scheduler/dialects/accept_request.h"

namespace cistern {
namespace {

// Takes the body by value, so that it is freed before the request is validated.
absl::StatusOr<ParsedRequest> ParseAndFree(const Services& services, const Dialect& dialect,
                                           Body body) {
  return ParseBody(services, dialect, body.text);
}

// Runs on an intake thread.
absl::StatusOr<Accepted> AcceptBody(const Services& services, const Dialect& dialect, Body body,
                                    KeyId key, const std::string& request_id,
                                    Generation::Listener listener) {
  const int64_t body_bytes = std::ssize(body.text);
  ASSIGN_OR_RETURN(ParsedRequest request, ParseAndFree(services, dialect, std::move(body)));
  request.draft.key = key;
  if (!request_id.empty()) request.draft.request_id = request_id;
  return Accept(services, std::move(request), body_bytes, std::move(listener));
}

Pending<Accepted> AcceptOnIntake(Exchange& exchange) {
  return OnIntake<Accepted>(
      exchange, [dialect = exchange.dialect, services = exchange.services(), key = exchange.key,
                 id = exchange.request_id, wake = exchange.wake](Body body) {
        absl::StatusOr<Accepted> accepted =
            AcceptBody(services, *dialect, std::move(body), key, id, wake);
        if (!accepted.ok()) services.metrics.CountRejection(accepted.status());
        return accepted;
      });
}

ReplyCoroutine WriteStream(const ReplyContext& reply, ReplyWriter& writer) {
  while (true) {
    if (reply.json.full()) co_yield Progress::kMore;
    const std::optional<Delta> delta = reply.generation.Next();
    if (delta) {
      co_yield writer.WriteDelta(reply, *delta);
      continue;
    }
    if (reply.generation.ending()) break;
    co_yield Progress::kWaiting;
  }
  const absl::Status ending = *reply.generation.ending();
  co_yield writer.WriteStreamEnd(reply, ending);
}

// A stream's head says 200, so it waits for as long as the request may yet be refused.
ReplyCoroutine ServeStream(Exchange& exchange, const ReplyContext& reply, ReplyWriter& writer) {
  const Generation& generation = reply.generation;
  exchange.holds_stream = true;
  while (exchange.holds_stream && !generation.confirmed() && !generation.ending()) {
    co_yield Progress::kWaiting;
  }
  exchange.holds_stream = false;
  const absl::Status ending = generation.ending().value_or(absl::OkStatus());
  if (!ending.ok() && !generation.confirmed()) {
    co_yield ReplyWithError(exchange, ending);
    co_return;
  }
  exchange.content_type = kEventStreamType;
  co_yield WriteStream(reply, writer);
}

ReplyCoroutine ServeWhole(Exchange& exchange, const ReplyContext& reply, ReplyWriter& writer) {
  while (!reply.generation.ending()) co_yield Progress::kWaiting;
  const absl::Status ending = *reply.generation.ending();
  if (ending.ok()) {
    co_yield writer.WriteWhole(reply);
  } else {
    co_yield ReplyWithError(exchange, ending);
  }
}

}  // namespace

ReplyCoroutine ServeInference(Exchange& exchange) {
  Pending<Accepted> pending = AcceptOnIntake(exchange);
  while (!pending.ready()) co_yield Progress::kWaiting;
  absl::StatusOr<Accepted>& accepted = pending.result();
  if (!accepted.ok()) {
    co_yield ReplyWithError(exchange, accepted.status());
    co_return;
  }
  const ReplyContext reply{exchange.services().model, accepted->generation, exchange.json};
  exchange.request_id = reply.request().id();
  // If the server disconnects the client, the log gives the reason.
  const absl::Cleanup cancel_with_reason = [&exchange, &reply] {
    if (!exchange.cut.ok()) reply.generation.Cancel(exchange.cut);
  };
  const auto serve = reply.request().stream() ? ServeStream : ServeWhole;
  co_yield serve(exchange, reply, *accepted->writer);
}

}  // namespace cistern
