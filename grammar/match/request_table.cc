#include "grammar/match/request_table.h"

#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "grammar/compile/packed_grammar.h"
#include "grammar/match/heap_meter.h"
#include "grammar/match/suspect.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;

// Each mask, and each token before it, is allowed some CPU time. What a request's masks take beyond
// that is a debt, which its cheaper masks pay off.
constexpr milliseconds kTimePerMask(50);
constexpr std::chrono::microseconds kTimePerMaskBit(1);
constexpr milliseconds kTimePerToken(2);
constexpr milliseconds kMaxDebt(2000);

std::chrono::nanoseconds CpuTimeNow() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

// How much more the process holds after `action`.
int64_t GrowthDuring(const auto& action) {
  const int64_t before = HeldBytes();
  action();
  return HeldBytes() - before;
}

absl::Status OutOfMemory() {
  return absl::ResourceExhaustedError(
      "the server's memory for grammars is full; try again, or raise its --grammar-memory");
}

}  // namespace

RequestTable::RequestTable(xgrammar::GrammarCompiler binder, int vocab_size, int64_t max_bytes,
                           Listener& listener)
    : binder_(std::move(binder)),
      listener_(listener),
      vocab_size_(vocab_size),
      max_bytes_(max_bytes),
      base_bytes_(HeldBytes()) {}

void RequestTable::Open(grammar_protocol::Open call) {
  Close(call.request);
  SharedGrammar& grammar = cache_.Acquire(call.digest);
  requests_[call.request] = {.grammar = &grammar, .stop_tokens = std::move(call.stop_tokens)};
  jobs_[&grammar].push_back({.request = call.request});
  if (!grammar.compiled && grammar.num_requests == 1)
    listener_.OnGrammarWanted(call.digest, call.was_open);
}

void RequestTable::Query(grammar_protocol::Query query) {
  const auto found = requests_.find(query.request);
  if (found == requests_.end() || !found->second.opened) {
    listener_.OnMask(query.request, query.choice, absl::InternalError("its grammar is not open"));
  } else if (Request& request = found->second; !request.error.ok()) {
    listener_.OnMask(query.request, query.choice, request.error);
  } else {
    request.bytes += GrowthDuring([&] {
      const auto [entry, is_new] = request.matchers.try_emplace(query.choice, request.stop_tokens);
      num_matchers_ += is_new ? 1 : 0;
      entry->second.Append(query.new_tokens);
    });
    jobs_[request.grammar].push_back(
        {.request = query.request, .choice = query.choice, .expected_time = request.last_job_time});
    KeepWithinLimit();
  }
}

void RequestTable::Close(uint64_t id) {
  if (const auto found = requests_.find(id); found != requests_.end()) {
    Release(id, found->second);
    requests_.erase(found);
  }
}

void RequestTable::SetCompiled(const Digest& digest, const absl::StatusOr<std::string>& packed) {
  SharedGrammar* grammar = cache_.Find(digest);
  if (grammar == nullptr) return;
  try {
    if (packed.ok()) grammar->bytes = GrowthDuring([&] { grammar->compiled = Unpack(*packed); });
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it stays uncompiled.
  }
  grammar->compiled_bytes = grammar->bytes;
  grammar->is_large = packed.ok() && IsLargeGrammar(*packed);
  if (grammar->compiled) return;
  std::vector<uint64_t> waiting;
  for (const Job& job : jobs_[grammar]) waiting.push_back(job.request);
  for (const uint64_t id : waiting) Fail(id, packed.ok() ? OutOfMemory() : packed.status());
}

void RequestTable::RunSlice(std::chrono::microseconds slice) {
  Job* job = ChooseJob();
  Request& request = requests_.at(job->request);
  if (const absl::Status status = job->fiber ? absl::OkStatus() : Begin(*job, request);
      !status.ok()) {
    Fail(job->request, status);
    return;
  }

  bool finished = false;
  const CpuTime start = CpuTimeNow();
  request.bytes += GrowthDuring([&] {
    const Suspect suspect(job->request);
    finished = job->fiber->Run(slice);
  });
  job->used_time += CpuTimeNow() - start;

  if (finished) {
    Finish(*job, request);
  } else if (request.debt + job->used_time - job->allowed_time > kMaxDebt) {
    Fail(job->request, Invalid("is too costly: its masks take {} ms more CPU time than is allowed",
                               kMaxDebt.count()));
  }
  KeepWithinLimit();
}

double RequestTable::ShareOfGrammarsInUse(bool only_large) const {
  return static_cast<double>(cache_.LeastBytesInUse(only_large)) / static_cast<double>(max_bytes_);
}

GrammarState RequestTable::state() const {
  return {.pid = getpid(),
          .num_requests = static_cast<int>(requests_.size()),
          .num_matchers = num_matchers_,
          .num_cached = cache_.num_kept(),
          .cached_bytes = cache_.kept_bytes()};
}

RequestTable::Job* RequestTable::ChooseJob() {
  const auto cost = [](const Job& job) { return std::max(job.expected_time, job.used_time); };
  const bool turn_is_taken = std::ranges::any_of(jobs_, [](const auto& entry) {
    return entry.second.front().was_preempted && entry.second.front().fiber;
  });
  Job* cheapest = nullptr;
  for (auto& [grammar, jobs] : jobs_) {
    Job& job = jobs.front();
    if (!grammar->compiled || (job.was_preempted && !job.fiber && turn_is_taken)) continue;
    if (cheapest == nullptr || cost(job) < cost(*cheapest)) cheapest = &job;
  }
  return cheapest;
}

absl::Status RequestTable::Begin(Job& job, Request& request) {
  const size_t num_tokens = job.choice ? request.matchers.at(*job.choice).num_new_tokens() : 0;
  job.allowed_time = kTimePerMask + kTimePerMaskBit * vocab_size_ + kTimePerToken * num_tokens;
  try {
    job.fiber = spare_fiber_ ? std::move(spare_fiber_) : std::make_unique<Fiber>();
    job.fiber->Assign([this, &job, &request] { job.result = Compute(job, request); });
    return absl::OkStatus();
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

RequestTable::Mask RequestTable::Compute(const Job& job, Request& request) {
  try {
    SharedGrammar& grammar = *request.grammar;
    if (!grammar.bound) grammar.bound = binder_.CompileGrammar(*grammar.compiled);
    grammar.has_states = true;
    if (!job.choice) return Matcher(request.stop_tokens).NextMask(*grammar.bound);
    return request.matchers.at(*job.choice).NextMask(*grammar.bound);
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  } catch (const std::exception&) {
    return Invalid("cannot be matched with this model's tokens");
  }
}

void RequestTable::Finish(Job& job, Request& request) {
  if (!job.result.ok()) {
    Fail(job.request, absl::Status(job.result.status()));
    return;
  }
  if (job.choice) {
    listener_.OnMask(job.request, *job.choice, job.result);
  } else {
    request.opened = true;
    listener_.OnOpened(job.request, absl::OkStatus());
  }
  request.bytes += GrowthDuring([&] { *job.result = std::vector<uint32_t>(); });
  request.debt = std::max(request.debt + job.used_time - job.allowed_time, CpuTime());
  request.last_job_time = job.used_time;
  spare_fiber_ = std::move(job.fiber);
  std::list<Job>& jobs = jobs_.at(request.grammar);
  jobs.pop_front();
  if (jobs.empty()) jobs_.erase(request.grammar);
}

void RequestTable::Fail(uint64_t id, const absl::Status& error) {
  Request& request = requests_.at(id);
  const std::list<Job> jobs = Release(id, request);
  if (request.opened) {
    request.error = error;
    for (const Job& job : jobs) listener_.OnMask(id, job.choice.value_or(0), error);
  } else {
    requests_.erase(id);
    listener_.OnOpened(id, error);
  }
}

std::list<RequestTable::Job> RequestTable::Release(uint64_t id, Request& request) {
  std::list<Job> dropped;
  SharedGrammar* grammar = std::exchange(request.grammar, nullptr);
  if (grammar == nullptr) return dropped;

  std::list<Job>& jobs = jobs_[grammar];
  for (auto next = jobs.begin(); next != jobs.end();) {
    if (const auto job = next++; job->request == id) dropped.splice(dropped.end(), jobs, job);
  }
  if (jobs.empty()) jobs_.erase(grammar);

  // What is left of the request's bytes is what it has added to the grammar.
  num_matchers_ -= static_cast<int>(request.matchers.size());
  grammar->bytes += std::exchange(request.bytes, 0) + GrowthDuring([&] {
                      if (!dropped.empty() && dropped.front().fiber)
                        dropped.front().fiber->Abandon();
                      request.matchers.clear();
                    });
  if (!grammar->compiled && grammar->num_requests == 1)
    listener_.OnGrammarUnwanted(grammar->digest);
  cache_.Release(*grammar);
  return dropped;
}

// If time cannot be traded for memory, the largest request gives way, whichever has just grown.
void RequestTable::KeepWithinLimit() {
  while (HeldBytes() - base_bytes_ > max_bytes_) {
    if (cache_.EvictOne() || PreemptOneJob() || ForgetOneGrammarsStates()) continue;
    const auto largest = std::ranges::max_element(
        requests_, {}, [](const auto& entry) { return entry.second.share_bytes(); });
    if (largest == requests_.end() || largest->second.share_bytes() <= 0) return;
    const auto& [id, request] = *largest;
    const bool is_too_large = request.share_bytes() > max_bytes_ * 3 / 4;
    Fail(id, is_too_large && !request.opened
                 ? Invalid("is too large to match within the server's --grammar-memory")
                 : OutOfMemory());
  }
}

bool RequestTable::PreemptOneJob() {
  Job* slowest = nullptr;
  for (auto& [grammar, jobs] : jobs_) {
    Job& job = jobs.front();
    if (!job.fiber || job.was_preempted) continue;
    if (slowest == nullptr || job.used_time > slowest->used_time) slowest = &job;
  }
  if (slowest == nullptr) return false;

  Request& request = requests_.at(slowest->request);
  request.bytes += GrowthDuring([&] {
    slowest->fiber->Abandon();
    if (slowest->choice) request.matchers.at(*slowest->choice).Rewind();
  });
  slowest->fiber.reset();
  // It will not be preempted again, and while it runs its grammar's states cannot be forgotten.
  Forget(request);
  slowest->was_preempted = true;
  slowest->expected_time = std::exchange(slowest->used_time, {});
  return true;
}

bool RequestTable::ForgetOneGrammarsStates() {
  Request* largest = nullptr;
  for (auto& [id, request] : requests_) {
    if (request.grammar == nullptr || !request.grammar->has_states) continue;
    const auto jobs = jobs_.find(request.grammar);
    if (jobs != jobs_.end() && jobs->second.front().fiber) continue;
    if (largest == nullptr || request.share_bytes() > largest->share_bytes()) largest = &request;
  }
  if (largest == nullptr) return false;
  Forget(*largest);
  return true;
}

void RequestTable::Forget(Request& request) {
  if (!std::exchange(request.grammar->has_states, false)) return;
  request.bytes += GrowthDuring([&] { ForgetStates(request.grammar->bound.value()); });
}

}  // namespace cistern
