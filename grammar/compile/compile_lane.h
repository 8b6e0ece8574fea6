#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "common/grammars/channel.h"
#include "common/grammars/protocol.h"
#include "grammar/compile/compiler.h"

namespace cistern {

// Runs one compiler at a time, for grammars in the order that they were added. Nothing here blocks.
class CompileLane {
 public:
  using Digest = grammar_protocol::Digest;

  struct Options {
    compiler::Order::Limits limits;

    // Where a grammar goes if it fails here and no piece was refused by name. Without one it fails.
    CompileLane* fallback = nullptr;
  };

  struct Entry {
    Digest digest{};
    bool needs_room = true;
  };

  struct Listener {
    // Whether there is room for another compiled grammar. While there is not, those that need it
    // wait. A grammar that turns out large needs room in the fallback too, or else goes to wait
    // there.
    std::function<bool()> has_room;

    // Answer it with Supply, or else Cancel.
    std::function<void(const Digest&)> on_source_wanted;

    // Once for each Add, unless it is cancelled, with the bytes for Unpack.
    std::function<void(const Digest&, const absl::StatusOr<std::string>&)> on_compiled;
  };

  CompileLane(Options options, Listener listener)
      : options_(options), listener_(std::move(listener)) {}

  void Add(const Entry& entry) { waiting_.push_back(entry); }
  void Cancel(const Digest& digest);

  bool Wants(const Digest& digest) const;
  void Supply(Grammar grammar);

  // Does all that can be done now. Call it after any of the above, on SIGCHLD, and on `interest`.
  void Advance();
  pollfd interest() const;

 private:
  struct Run {
    pid_t pid;
    Channel channel;
    std::optional<Digest> digest;  // Unset once it is finished or cancelled.
    bool needs_room = true;
    bool supplied = false;
    std::string field;
  };

  absl::Status Start(const Entry& entry);
  void ReadReports();
  bool HasRoomFor(const std::string& packed_grammar) const;
  void Finish(const absl::StatusOr<std::string>& result);
  void FallBackOrFail(const absl::Status& error);
  absl::Status ErrorForDeath(int wait_status) const;

  Options options_;
  Listener listener_;
  std::deque<Entry> waiting_;
  std::optional<Run> run_;  // Kept until the child is gone, so that two never hold memory at once.
};

}  // namespace cistern
