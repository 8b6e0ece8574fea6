#pragma once

#include <cstdint>
#include <string_view>

#include "scheduler/api/http/exchange.h"

namespace cistern {

struct Route {
  enum class Kind : uint8_t {
    kProbe,      // Answered at once, whatever the load.
    kInfo,       // About the model. Also answered at once.
    kStatus,     // Asks the engine for its state.
    kControl,    // Changes the engine's state.
    kTokenizer,  // This kind and the next have a body.
    kInference,
  };

  bool takes_body() const { return kind == Kind::kTokenizer || kind == Kind::kInference; }
  Privilege privilege() const;

  std::string_view method;
  std::string_view path;  // One that ends in a slash matches all that start with it.
  Kind kind;
  ReplyCoroutine (*handler)(Exchange&);
  const Dialect* dialect = nullptr;  // For ServeInference, and for the form of errors.
};

// Null if there is none. A path has one method.
const Route* FindRoute(std::string_view path);

// Answers a CORS preflight, for any path. Browsers send no key with one.
const Route& PreflightRoute();

// inference_routes.cc
ReplyCoroutine ServeInference(Exchange& exchange);

// model_routes.cc
ReplyCoroutine ServeModels(Exchange& exchange);
ReplyCoroutine ServeModel(Exchange& exchange);
ReplyCoroutine ServeCountTokens(Exchange& exchange);
ReplyCoroutine ServeTokenize(Exchange& exchange);
ReplyCoroutine ServeDetokenize(Exchange& exchange);
ReplyCoroutine ServeTokenizerInfo(Exchange& exchange);

// admin_routes.cc
ReplyCoroutine ServeHealth(Exchange& exchange);
ReplyCoroutine ServeReady(Exchange& exchange);
ReplyCoroutine ServeMetrics(Exchange& exchange);
ReplyCoroutine ServeStatus(Exchange& exchange);
ReplyCoroutine ServeFlushCache(Exchange& exchange);
ReplyCoroutine ServeSleep(Exchange& exchange);
ReplyCoroutine ServeWakeUp(Exchange& exchange);

}  // namespace cistern
