#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "common/status.h"
#include "scheduler/engine/request/generation.h"
#include "scheduler/engine/request/reply_size.h"
#include "scheduler/engine/request/valid_request.h"
#include "scheduler/engine/server_status.h"

namespace cistern {

// Runs requests on the workers. Thread-safe: no call blocks, and none waits for a step. A Reply
// callback is called exactly once, on any thread and possibly before the call returns; it must not
// block. If too many calls are already waiting for a reply, it gets RESOURCE_EXHAUSTED.
class Engine {
 public:
  template <typename T>
  using Reply = std::function<void(absl::StatusOr<T>)>;

  // Keeps a call alive: dropping it cancels the call. Any thread may drop it while the engine
  // exists.
  using Hold = std::shared_ptr<void>;

  virtual ~Engine() = default;

  // Charges the request's memory, and its reply's, and queues it. The APIs call this only
  // through Submit, in submit.h.
  virtual absl::StatusOr<Generation> Enqueue(ValidRequest request, ReplySize reply,
                                             Generation::Listener listener) = 0;

  // Ends the unfinished choices of every request with this key and id, and replies with how many
  // requests that was.
  virtual void Abort(KeyId key, std::string request_id, Reply<int> reply) = 0;

  // Requests are accepted only while serving.
  virtual ServerState state() const = 0;

  virtual void GetStatus(Reply<ServerStatus> reply) = 0;

  // Empties the prefix cache. Running requests keep their blocks, but nothing can hit them.
  virtual void FlushCache(Reply<Flushed> reply) = 0;

  // Refuses new requests, waits for the accepted ones, and has the workers give the KV pool and
  // scratch back to the system. Replies with the bytes freed. While it still waits, a Wake cancels
  // it with ABORTED, and so does dropping the Hold. The server then takes requests again.
  [[nodiscard]] virtual Hold BeginSleep(Reply<int64_t> reply) = 0;

  // Replies with the bytes allocated again. After a failure the server is still asleep.
  virtual void Wake(Reply<int64_t> reply) = 0;
};

}  // namespace cistern
