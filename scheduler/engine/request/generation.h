#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/sampling_params.h"
#include "common/status.h"
#include "scheduler/engine/request/choice_output.h"
#include "scheduler/engine/request/choice_reader.h"
#include "scheduler/engine/request/valid_request.h"

namespace cistern {

class RequestState;

// A client's handle to an accepted request. Dropping it cancels whatever has not finished and
// releases the request's memory. One thread at a time may use it.
class Generation {
 public:
  // Called on the step loop when there is something new to read: for a whole reply, only when it
  // ends. It is not called again until Next has returned nothing. It can run before Submit returns
  // and after the Generation is gone, so it must hold its target weakly, and only schedule work.
  using Listener = std::function<void()>;

  explicit Generation(std::shared_ptr<RequestState> state);
  Generation(Generation&&) noexcept;
  Generation& operator=(Generation&&) = delete;
  ~Generation();

  const ValidRequest& request() const;

  // Whether the request can no longer be refused. A grammar is checked after Submit has returned,
  // so a stream's head waits for this, or for the ending. The listener is called when it changes.
  bool confirmed() const;

  // For a stream: the next delta, if there is one now. A choice that gets too far ahead of its
  // client is paused until the client catches up.
  std::optional<Delta> Next();

  // For a whole reply that ended OK.
  const ChoiceOutput& output(int choice) const;

  // Makes the events of a choice. Give it each of the choice's deltas in turn, or its whole output.
  ChoiceReader& reader(int choice) { return readers_[choice]; }

  // Ends what has not finished, with this reason in the log.
  void Cancel(absl::Status reason);

  // Unset while the request runs, and for a stream until Next has returned every delta. Then OK if
  // every choice has its Finish, or else why the request failed.
  std::optional<absl::Status> ending() const;

  // The logprobs of each prompt token from the task's `scoring->start` on. Read them only once a
  // choice of the prompt has given a delta, or the request has ended. By then they are complete,
  // unless the request was aborted.
  std::span<const TokenLogprob> prompt_logprobs(int prompt) const;

 private:
  std::shared_ptr<RequestState> state_;
  std::vector<ChoiceReader> readers_;
};

}  // namespace cistern
