#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/grammar.h"
#include "common/status.h"
#include "common/token_mask.h"
#include "scheduler/core/sequence.h"
#include "scheduler/core/task.h"

namespace cistern {

struct GrammarOpening {
  RequestId request;
  std::shared_ptr<const Grammar> grammar;
  Tenant tenant{};
  std::vector<TokenId> stop_tokens;  // Each is allowed exactly where the grammar may end.

  // In a process that was lost. It may hold KV blocks, so it does not wait for room.
  bool was_open = false;
};

// Asks for the mask of a choice's next token.
struct MaskQuery {
  ChoiceId choice;
  std::vector<TokenId> new_tokens;  // Generated since the last query. All of them, in the first.
};

struct MaskAnswer {
  ChoiceId choice;
  absl::StatusOr<TokenMask> mask;  // An error is the request's ending.
};

// The grammar process, as the step loop knows it. No call blocks, and all but `state` come from one
// thread. A callback runs on any thread, and must not block either.
class GrammarService {
 public:
  struct Listener {
    // Once for each Open. An error is the request's ending.
    std::function<void(RequestId, absl::Status)> on_opened;

    // One answer for each query, in any order and grouping.
    std::function<void(std::vector<MaskAnswer>)> on_masks;

    // The process is gone, with every open request. `culprit` is the request that it died of, if
    // that is known, and `cause` is then that request's ending. Nothing more is reported, and
    // every call is dropped, until the next Begin.
    std::function<void(std::optional<RequestId> culprit, absl::Status cause)> on_lost;
  };

  virtual ~GrammarService() = default;

  // Starts a process. Calls may follow at once, and wait for it. If none can be started, each Open
  // fails.
  virtual void Begin(Listener listener) = 0;

  // Compiles a request's grammar, or finds it among the tenant's.
  virtual void Open(GrammarOpening opening) = 0;

  // For requests that have opened. A choice has at most one query unanswered.
  virtual void Query(std::vector<MaskQuery> queries) = 0;

  // Frees what is held for a request, at any time after Open. What it is still owed may not come.
  virtual void Close(RequestId request) = 0;

  // As the process reported it when it last acknowledged a call.
  virtual GrammarState state() const = 0;
};

}  // namespace cistern
