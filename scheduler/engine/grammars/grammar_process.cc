#include "scheduler/engine/grammars/grammar_process.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "common/check.h"
#include "scheduler/engine/grammars/grammar_connection.h"
#include "scheduler/engine/telemetry/log.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr milliseconds kTick(100);
constexpr milliseconds kNever(-1);

// Opens wait through this many failed starts in a row, and are refused after that.
constexpr int kPatientStarts = 3;
constexpr int kMaxDoublings = 7;

// A replay of many long replies is sent in parts.
constexpr size_t kMaxTokensPerCall = 16384;

class GrammarProcess final : public GrammarService {
 public:
  GrammarProcess(const Tokenizer& tokenizer, GrammarProcessOptions options, Log& log)
      : tokenizer_(tokenizer), options_(std::move(options)), log_(log) {
    CISTERN_CHECK(wake_up_.valid());
  }

  ~GrammarProcess() override {
    Post([&] { stopping_ = true; });
    thread_.join();
  }

  void Begin(Listener listener) override {
    Post([&] {
      CISTERN_CHECK(!listener_);
      listener_ = std::move(listener);
    });
  }

  void Open(GrammarOpening opening) override {
    Post([&] {
      if (listener_) calls_.push_back(std::move(opening));
    });
  }

  void Query(std::vector<MaskQuery> queries) override {
    Post([&] {
      if (listener_) std::ranges::move(queries, std::back_inserter(queries_));
    });
  }

  void Close(RequestId request) override {
    Post([&] {
      // An Open that has not been sent need not be, and would keep its grammar alive.
      const auto is_its = [&](const Call& call) { return call.request == request && call.grammar; };
      if (listener_ && std::erase_if(calls_, is_its) == 0) calls_.push_back({request});
    });
  }

  GrammarState state() const override {
    const std::scoped_lock lock(mutex_);
    return state_;
  }

 private:
  using Call = GrammarOpening;  // One without a grammar is a Close.

  auto Locked(const auto& action) {
    const std::scoped_lock lock(mutex_);
    return action();
  }

  void Post(const auto& change) {
    Locked(change);
    eventfd_write(wake_up_.get(), 1);
  }

  // The rest runs on the thread, which also owns the process: the kernel kills that when it ends.

  // Waits for a Post, the event or the timeout. Returns false if it is time to stop.
  bool Wait(milliseconds timeout, pollfd event = {.fd = -1}) {
    if (stopping_) return false;
    std::array events = {pollfd{wake_up_.get(), POLLIN, 0}, event};
    poll(events.data(), events.size(), static_cast<int>(timeout.count()));
    eventfd_t count = 0;
    if (events[0].revents != 0) eventfd_read(wake_up_.get(), &count);
    return !stopping_;
  }

  void Run() {
    while (Wait(kNever)) {
      const std::optional<Listener> listener = Locked([&] { return listener_; });
      if (!listener) continue;
      const std::unique_ptr<GrammarConnection> connection = StartEventually(*listener);
      if (connection == nullptr || !ServeUntilLost(*connection)) return;

      const GrammarConnection::Loss loss = connection->End();
      log_.Warning("the grammar process was lost", {{"cause", loss.ending}});
      Locked([&] {
        listener_.reset();
        calls_.clear();
        queries_.clear();
        state_ = {};
      });
      listener->on_lost(loss.culprit, loss.cause);
    }
  }

  // Null if it is time to stop.
  std::unique_ptr<GrammarConnection> StartEventually(const Listener& listener) {
    for (int num_failures = 1;; ++num_failures) {
      absl::StatusOr<std::unique_ptr<GrammarConnection>> connection = Start(listener);
      if (connection.ok()) return *std::move(connection);
      if (num_failures <= kPatientStarts) {
        log_.Warning("cannot start the grammar process",
                     {{"cause", MessageOf(connection.status())}});
      }
      const auto retry_time =
          steady_clock::now() +
          options_.restart_delay * (1 << std::min(num_failures - 1, kMaxDoublings));
      while (steady_clock::now() < retry_time) {
        if (num_failures >= kPatientStarts) RefuseOpens(listener);
        const auto rest = std::chrono::ceil<milliseconds>(retry_time - steady_clock::now());
        if (!Wait(std::max(rest, milliseconds(0)))) return nullptr;
      }
    }
  }

  // Null if it is time to stop.
  absl::StatusOr<std::unique_ptr<GrammarConnection>> Start(const Listener& listener) {
    const auto on_state = [this](const GrammarState& state) { Locked([&] { state_ = state; }); };
    ASSIGN_OR_RETURN(auto connection,
                     GrammarConnection::Start(tokenizer_, options_,
                                              {on_state, listener.on_opened, listener.on_masks}));
    while (!connection->ready()) {
      if (!Wait(kTick, connection->interest())) return nullptr;
      if (!connection->Exchange()) return absl::UnavailableError("it " + connection->End().ending);
    }
    return connection;
  }

  void RefuseOpens(const Listener& listener) {
    for (const Call& call : Locked([&] { return std::exchange(calls_, {}); })) {
      if (call.grammar == nullptr) continue;
      listener.on_opened(call.request,
                         absl::UnavailableError("the grammar process cannot be started"));
    }
  }

  // Returns false if it is time to stop.
  bool ServeUntilLost(GrammarConnection& connection) {
    while (true) {
      if (connection.drained()) SendNext(connection);
      if (!connection.Exchange()) return true;
      const bool has_more =
          connection.drained() && Locked([&] { return !queries_.empty() || !calls_.empty(); });
      const milliseconds timeout = connection.idle() ? kNever : kTick;
      if (!Wait(has_more ? milliseconds(0) : timeout, connection.interest())) return false;
    }
  }

  // Queries go first, as a step may be waiting for them.
  void SendNext(GrammarConnection& connection) {
    std::unique_lock lock(mutex_);
    std::vector<MaskQuery> queries;
    for (size_t num_tokens = 0; !queries_.empty() && num_tokens < kMaxTokensPerCall;) {
      num_tokens += queries_.front().new_tokens.size() + 1;
      queries.push_back(std::move(queries_.front()));
      queries_.pop_front();
    }
    std::optional<Call> call;
    if (!calls_.empty()) {
      call = std::move(calls_.front());
      calls_.pop_front();
    }
    lock.unlock();

    if (!queries.empty()) connection.Query(std::move(queries));
    if (call && call->grammar != nullptr) {
      connection.Open(*std::move(call));
    } else if (call) {
      connection.Close(call->request);
    }
  }

  const Tokenizer& tokenizer_;
  const GrammarProcessOptions options_;
  Log& log_;
  const Descriptor wake_up_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::atomic<bool> stopping_ = false;

  mutable std::mutex mutex_;
  std::optional<Listener> listener_;  // Set from Begin until the process is lost.
  std::deque<Call> calls_;
  std::deque<MaskQuery> queries_;
  GrammarState state_;

  std::thread thread_{[this] { Run(); }};
};

}  // namespace

std::filesystem::path GrammarProgram() { return ProgramBesideThisOne("cistern-grammar"); }

std::unique_ptr<GrammarService> MakeGrammarProcess(const Tokenizer& tokenizer,
                                                   GrammarProcessOptions options, Log& log) {
  return std::make_unique<GrammarProcess>(tokenizer, std::move(options), log);
}

}  // namespace cistern
