#pragma once

#include <cstdint>
#include <string_view>

#include "scheduler/api/http/exchange.h"

namespace cistern {

struct Route {
  enum class Kind : uint8_t {
    kProbe,      // Answered at once, whatever the load.
    kInfo,       // About the model. Also answered at once.
    kStatus,     // Asks the engine.
    kControl,    // Tells it.
    kTokenizer,  // This and the next have a body.
    kInference,
  };

  bool takes_body() const { return kind == Kind::kTokenizer || kind == Kind::kInference; }
  Privilege privilege() const;

  std::string_view method;
  std::string_view path;  // One that ends in a slash matches all that start with it.
  Kind kind;
  Writing (*handler)(Exchange&);
};

// Null if there is none. A path has one method.
const Route* FindRoute(std::string_view path);

// Answers a CORS preflight, for any path. Browsers send no key with one.
const Route& PreflightRoute();

// inference_routes.cc
Writing ServeCompletion(Exchange& exchange);
Writing ServeChatCompletion(Exchange& exchange);
Writing ServeSglangGenerate(Exchange& exchange);

// model_routes.cc
Writing ServeModels(Exchange& exchange);
Writing ServeModel(Exchange& exchange);
Writing ServeTokenize(Exchange& exchange);
Writing ServeDetokenize(Exchange& exchange);
Writing ServeTokenizerInfo(Exchange& exchange);

// admin_routes.cc
Writing ServeHealth(Exchange& exchange);
Writing ServeReady(Exchange& exchange);
Writing ServeMetrics(Exchange& exchange);
Writing ServeStatus(Exchange& exchange);
Writing ServeFlushCache(Exchange& exchange);
Writing ServeSleep(Exchange& exchange);
Writing ServeWakeUp(Exchange& exchange);

}  // namespace cistern
