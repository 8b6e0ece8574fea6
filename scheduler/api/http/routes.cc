#include "scheduler/api/http/routes.h"

#include <array>

#include "scheduler/dialects/anthropic/request.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "scheduler/dialects/openai/completion.h"
#include "scheduler/dialects/responses/request.h"
#include "scheduler/dialects/sglang/generate.h"

namespace cistern {
namespace {

using Kind = Route::Kind;

constexpr auto kRoutes = std::to_array<Route>({
    {"POST", "/v1/completions", Kind::kInference, ServeInference, &openai::kCompletion},
    {"POST", "/v1/chat/completions", Kind::kInference, ServeInference, &openai::kChatCompletion},
    {"POST", "/v1/responses", Kind::kInference, ServeInference, &responses::kCreate},
    {"POST", "/v1/messages", Kind::kInference, ServeInference, &anthropic::kMessages},
    {"POST", "/generate", Kind::kInference, ServeInference, &sglang::kGenerate},
    {"POST", "/v1/messages/count_tokens", Kind::kTokenizer, ServeCountTokens,
     &anthropic::kMessages},
    {"POST", "/tokenize", Kind::kTokenizer, ServeTokenize},
    {"POST", "/detokenize", Kind::kTokenizer, ServeDetokenize},
    {"GET", "/tokenizer_info", Kind::kInfo, ServeTokenizerInfo},
    {"GET", "/v1/models", Kind::kInfo, ServeModels},
    {"GET", "/v1/models/", Kind::kInfo, ServeModel},
    {"GET", "/health", Kind::kProbe, ServeHealth},
    {"GET", "/ready", Kind::kProbe, ServeReady},
    {"GET", "/metrics", Kind::kProbe, ServeMetrics},
    {"GET", "/status", Kind::kStatus, ServeStatus},
    {"POST", "/flush_cache", Kind::kControl, ServeFlushCache},
    {"POST", "/sleep", Kind::kControl, ServeSleep},
    {"POST", "/wake_up", Kind::kControl, ServeWakeUp},
});

}  // namespace

Privilege Route::privilege() const {
  if (kind == Kind::kProbe) return Privilege::kNone;
  if (kind == Kind::kStatus) return Privilege::kInspect;
  return kind == Kind::kControl ? Privilege::kControl : Privilege::kUse;
}

const Route* FindRoute(std::string_view path) {
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path)
      return &route;
    // Not for the admin routes, which a proxy may block by their exact paths.
    if (route.takes_body() && path.ends_with('/') && path.substr(0, path.size() - 1) == route.path)
      return &route;
  }
  return nullptr;
}

const Route& PreflightRoute() {
  static constexpr Route kRoute{"OPTIONS", "", Kind::kProbe,
                                [](Exchange&) { return ReplyCoroutine(); }};
  return kRoute;
}

}  // namespace cistern
