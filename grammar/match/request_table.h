#pragma once

#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "grammar/match/fiber.h"
#include "grammar/match/grammar_cache.h"
#include "grammar/match/matcher.h"

namespace cistern {

// The open requests, and the masks that they wait for.
//
// Each mask is a job, which runs a slice at a time. A grammar's jobs run in order, so that no state
// of it is worked out twice. Among grammars, the job that looks cheapest goes first.
class RequestTable {
 public:
  using Digest = grammar_protocol::Digest;
  using Mask = absl::StatusOr<std::vector<uint32_t>>;

  class Listener {
   public:
    virtual ~Listener() = default;

    // Answer the first with SetCompiled, unless the second comes before that.
    virtual void OnGrammarWanted(const Digest& digest, bool was_open) = 0;
    virtual void OnGrammarUnwanted(const Digest& digest) = 0;

    virtual void OnOpened(uint64_t request, const absl::Status& status) = 0;
    virtual void OnMask(uint64_t request, int choice, const Mask& mask) = 0;
  };

  // It keeps what the process holds to about `max_bytes` more than now.
  RequestTable(xgrammar::GrammarCompiler binder, int vocab_size, int64_t max_bytes,
               Listener& listener);

  void Open(grammar_protocol::Open call);
  void Query(grammar_protocol::Query query);
  void Close(uint64_t id);
  void SetCompiled(const Digest& digest, const absl::StatusOr<std::string>& packed);

  bool has_work() { return ChooseJob() != nullptr; }

  // Runs one job for up to `slice`. There must be work.
  void RunSlice(std::chrono::microseconds slice);

  // How much of `max_bytes` the grammars in use would hold if all else were freed.
  double ShareOfGrammarsInUse(bool only_large = false) const;

  GrammarState state() const;

 private:
  using CpuTime = std::chrono::nanoseconds;

  struct Request {
    // What it holds, with its part of the grammar.
    int64_t share_bytes() const {
      return grammar == nullptr ? 0 : bytes + grammar->bytes / grammar->num_requests;
    }

    SharedGrammar* grammar = nullptr;  // Null once it has failed.
    std::vector<TokenId> stop_tokens;
    std::map<int, Matcher> matchers;  // By choice.
    int64_t bytes = 0;                // How much the process has grown by its jobs.
    CpuTime last_job_time{};
    CpuTime debt{};
    bool opened = false;
    absl::Status error;
  };

  struct Job {
    uint64_t request = 0;
    std::optional<int> choice;  // Unset for the trial of the first mask, which opens the request.
    CpuTime expected_time{};
    CpuTime allowed_time{};
    CpuTime used_time{};
    std::unique_ptr<Fiber> fiber;  // Set while it is under way.
    bool was_preempted = false;    // Such jobs take turns, and are not preempted again.
    Mask result = absl::UnknownError("");
  };

  Job* ChooseJob();

  absl::Status Begin(Job& job, Request& request);
  Mask Compute(const Job& job, Request& request);
  void Finish(Job& job, Request& request);

  // Answers all that the request is owed with the error, and frees what it holds.
  void Fail(uint64_t id, const absl::Status& error);

  // Returns the jobs that it had not finished.
  std::list<Job> Release(uint64_t id, Request& request);

  void KeepWithinLimit();

  // Each frees memory at the price of time, and returns false if it finds none to free.
  bool PreemptOneJob();
  bool ForgetOneGrammarsStates();

  static void Forget(Request& request);

  xgrammar::GrammarCompiler binder_;
  Listener& listener_;
  const int vocab_size_;
  const int64_t max_bytes_;
  const int64_t base_bytes_;

  GrammarCache cache_;
  std::map<uint64_t, Request> requests_;
  std::map<const SharedGrammar*, std::list<Job>> jobs_;  // No list is empty.
  std::unique_ptr<Fiber> spare_fiber_;
  int num_matchers_ = 0;
};

}  // namespace cistern
