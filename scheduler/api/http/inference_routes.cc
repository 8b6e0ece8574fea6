#include <absl/cleanup/cleanup.h>

#include <utility>

#include "scheduler/api/http/routes.h"
#include "scheduler/dialects/accept_request.h"
#include "scheduler/dialects/openai/reply.h"
#include "scheduler/dialects/sglang/reply.h"

namespace cistern {
namespace {

absl::StatusOr<GenerationRequest> Parse(const Services& services, Dialect dialect, Body body) {
  return ParseBody(services, dialect, body.text);
}

// Runs on an intake thread.
absl::StatusOr<Accepted> AcceptBody(const Services& services, Dialect dialect, Body body, KeyId key,
                                    const std::string& request_id, Generation::Listener listener) {
  const int64_t body_bytes = std::ssize(body.text);
  ASSIGN_OR_RETURN(GenerationRequest request, Parse(services, dialect, std::move(body)));
  request.draft.key = key;
  if (!request_id.empty()) request.draft.request_id = request_id;
  return Accept(services, std::move(request), body_bytes, std::move(listener));
}

Pending<Accepted> AcceptOnIntake(Exchange& exchange, Dialect dialect) {
  return OnIntake<Accepted>(exchange, [dialect, services = exchange.services(), key = exchange.key,
                                       id = exchange.request_id, wake = exchange.wake](Body body) {
    absl::StatusOr<Accepted> accepted =
        AcceptBody(services, dialect, std::move(body), key, id, wake);
    if (!accepted.ok()) services.metrics.CountRejection(accepted.status());
    return accepted;
  });
}

// The reply to a request that is a stream, or has ended.
ReplyCoroutine WriteReply(Exchange& exchange, const ReplyContext& reply) {
  const bool sglang = reply.format.dialect == Dialect::kSglang;
  if (reply.request().stream) {
    exchange.content_type = kEventStreamType;
    return sglang ? WriteSglangStream(reply) : WriteOpenAiStream(reply);
  }
  const absl::Status ending = *reply.generation.ending();
  if (!ending.ok()) return ReplyWithError(exchange, ending);
  return sglang ? WriteSglangReply(reply) : WriteOpenAiReply(reply);
}

ReplyCoroutine ServeInference(Exchange& exchange, Dialect dialect) {
  Pending<Accepted> pending = AcceptOnIntake(exchange, dialect);
  while (!pending.ready()) co_yield Progress::kWaiting;
  absl::StatusOr<Accepted>& accepted = pending.result();
  if (!accepted.ok()) {
    co_yield ReplyWithError(exchange, accepted.status());
    co_return;
  }
  const ReplyContext reply{exchange.services().model, accepted->format, accepted->generation,
                           exchange.json};
  exchange.request_id = reply.request().id;
  const absl::Cleanup name_the_cut = [&exchange, &reply] {
    if (!exchange.cut.ok()) reply.generation.Cancel(exchange.cut);
  };
  while (!reply.request().stream && !reply.generation.ending()) co_yield Progress::kWaiting;
  co_yield WriteReply(exchange, reply);
}

}  // namespace

ReplyCoroutine ServeCompletion(Exchange& exchange) {
  return ServeInference(exchange, Dialect::kCompletion);
}

ReplyCoroutine ServeChatCompletion(Exchange& exchange) {
  return ServeInference(exchange, Dialect::kChat);
}

ReplyCoroutine ServeSglangGenerate(Exchange& exchange) {
  return ServeInference(exchange, Dialect::kSglang);
}

}  // namespace cistern
