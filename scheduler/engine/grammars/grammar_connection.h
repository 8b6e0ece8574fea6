#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/grammars/channel.h"
#include "common/grammars/protocol.h"
#include "common/os/awake_clock.h"
#include "scheduler/engine/grammars/grammar_process.h"
#include "scheduler/engine/workers/child_process.h"

namespace cistern {

// One life of the grammar process, and what has been opened in it. No call blocks, except End and
// the destructor, which wait for the process to die. Not thread-safe.
class GrammarConnection {
 public:
  struct Listener {
    std::function<void(const GrammarState&)> on_state;
    std::function<void(RequestId, absl::Status)> on_opened;
    std::function<void(std::vector<MaskAnswer>)> on_masks;
  };

  struct Loss {
    std::string ending;  // For the log.
    std::optional<RequestId> culprit;
    absl::Status cause;
  };

  // The options must outlive it.
  static absl::StatusOr<std::unique_ptr<GrammarConnection>> Start(
      const Tokenizer& tokenizer, const GrammarProcessOptions& options, Listener listener);

  // Whether the process has taken in the vocabulary.
  bool ready() const { return ready_; }

  // Whether the process has taken all that was sent. Wait for that, so that calls are not held
  // twice.
  bool drained() const { return channel_.unsent_bytes() == 0; }

  // As GrammarService's.
  void Open(GrammarOpening opening);
  void Query(std::vector<MaskQuery> queries);
  void Close(RequestId request);

  // Sends and receives what it can. Returns false once the process is dead, frozen or talks
  // nonsense. Call it on `interest`, and at least every 100 ms unless it is idle.
  bool Exchange();
  pollfd interest() const { return channel_.interest(); }
  bool idle() const { return ready_ && requests_.empty() && num_unacknowledged_ == 0; }

  // Kills the process if it still lives, and says how it ended.
  Loss End();

 private:
  struct OpenRequest {
    std::shared_ptr<const Grammar> grammar;
    grammar_protocol::Digest digest;
  };

  GrammarConnection(std::unique_ptr<ChildProcess> child, Descriptor socket, Descriptor errors,
                    const GrammarProcessOptions& options, Listener listener);

  void Send(const grammar_protocol::Call& call) { channel_.Send(call); }

  // Each returns whether the reply makes sense.
  bool Handle(const grammar_protocol::State& state);
  bool Handle(const grammar_protocol::SourceWanted& wanted);
  bool Handle(const grammar_protocol::Opened& opened);
  bool Handle(grammar_protocol::Answers& reply);

  // Pings a process that has been quiet. Returns false if it has been silent for too long.
  bool CheckSilence();
  std::string_view MainFieldOf(RequestId request) const;

  std::unique_ptr<ChildProcess> child_;
  Channel channel_;
  Descriptor errors_;  // Its standard error.
  const GrammarProcessOptions& options_;
  Listener listener_;

  absl::flat_hash_map<RequestId, OpenRequest> requests_;
  bool ready_ = false;
  int num_unacknowledged_ =
      1;  // Calls that are answered with a State. The vocabulary is the first.
  AwakeClock clock_;
  AwakeClock::TimePoint last_heard_ = clock_.Now();
  std::string fault_;  // Why it is to be killed, if it is.
};

}  // namespace cistern
