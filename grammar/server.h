#pragma once

#include "common/grammars/channel.h"
#include "common/grammars/memory.h"
#include "common/grammars/protocol.h"
#include "grammar/compile/compile_lane.h"
#include "grammar/match/request_table.h"

namespace cistern {

// The grammar process's event loop. It has one thread, which never waits for a compiler, and looks
// at the scheduler's calls after every few milliseconds of work.
class GrammarServer final : private RequestTable::Listener {
 public:
  // Serves the scheduler until it hangs up. Returns the exit status.
  static int Serve(Channel scheduler);

 private:
  using Digest = grammar_protocol::Digest;

  GrammarServer(Channel scheduler, const GrammarShares& shares, xgrammar::GrammarCompiler binder,
                int vocab_size);

  void Run();
  void Handle(grammar_protocol::Call call);
  bool CanWork();
  void Work();
  void SendAnswers();
  CompileLane::Listener LaneListener(double max_share, double max_large_share);

  void OnGrammarWanted(const Digest& digest, bool was_open) override;
  void OnGrammarUnwanted(const Digest& digest) override;
  void OnOpened(uint64_t request, const absl::Status& status) override;
  void OnMask(uint64_t request, int choice, const RequestTable::Mask& mask) override;

  Channel scheduler_;
  RequestTable requests_;

  // Most grammars compile in a few milliseconds. Each gets a short try in the quick lane, so that
  // it does not wait behind costly ones, which start again in the patient lane at a low priority.
  CompileLane patient_lane_;
  CompileLane quick_lane_;

  grammar_protocol::Answers answers_;  // Not yet sent.
};

}  // namespace cistern
