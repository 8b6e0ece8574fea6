#include "grammar/server.h"

#include <sys/signalfd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/check.h"
#include "common/os/allocator.h"
#include "grammar/confinement.h"
#include "grammar/match/suspect.h"

namespace cistern {
namespace {

namespace protocol = grammar_protocol;
using std::chrono::steady_clock;

constexpr std::chrono::milliseconds kSlice(2);

constexpr int kQuickCompileMilliseconds = 40;
constexpr int kPatientCompileMilliseconds = 2000;
constexpr int kPatientNiceness = 10;

// A lane waits while the grammars in use fill this much of the table, which leaves room for
// matching. Small grammars alone cannot close the patient lane, nor large ones the quick lane.
constexpr double kQuickMaxShare = 0.45;
constexpr double kPatientMaxShare = 0.55;
constexpr double kPatientMaxLargeShare = 0.3;

// A reply is sent when it has this much, and no more masks are made while this much is unsent.
constexpr size_t kReplyBytes = 256 * kKiB;
constexpr size_t kMaxAnswersPerReply = 128;

// The rest of the share is for messages, holes in the heap, and what one slice may allocate.
constexpr int64_t TableBytesOf(const GrammarShares& shares) {
  return shares.matching_bytes * 2 / 3;
}
constexpr int64_t PackedBytesOf(const GrammarShares& shares) { return shares.matching_bytes / 12; }

// Readable when a child has ended.
Descriptor WatchChildren() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  Descriptor watch(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC));
  CISTERN_CHECK(watch.valid());
  return watch;
}

}  // namespace

int GrammarServer::Serve(Channel scheduler) {
  std::optional<protocol::Call> call;
  while (!call && scheduler.Wait()) call = scheduler.Receive<protocol::Call>();
  const auto* vocabulary = call ? std::get_if<protocol::Vocabulary>(&*call) : nullptr;
  if (vocabulary == nullptr) return 1;

  const auto vocab_size = static_cast<int>(vocabulary->sizes.size());
  const auto shares = GrammarShares::Within(vocabulary->memory_bytes, vocab_size);
  LimitMemory(shares.process_bytes());
  Suspect::HandleFatalSignals();
  xgrammar::GrammarCompiler binder = MakeBinder(*vocabulary);
  call.reset();
  ReturnFreeHeap();
  GrammarServer(std::move(scheduler), shares, std::move(binder), vocab_size).Run();
  return 0;
}

GrammarServer::GrammarServer(Channel scheduler, const GrammarShares& shares,
                             xgrammar::GrammarCompiler binder, int vocab_size)
    : scheduler_(std::move(scheduler)),
      requests_(std::move(binder), vocab_size, TableBytesOf(shares), *this),
      patient_lane_({.limits = {.memory_bytes = shares.patient_compiler_bytes,
                                .packed_bytes = PackedBytesOf(shares),
                                .cpu_milliseconds = kPatientCompileMilliseconds,
                                .niceness = kPatientNiceness}},
                    LaneListener(kPatientMaxShare, kPatientMaxLargeShare)),
      quick_lane_({.limits = {.memory_bytes = shares.quick_compiler_bytes,
                              .packed_bytes = kMiB / 2,
                              .cpu_milliseconds = kQuickCompileMilliseconds},
                   .fallback = &patient_lane_},
                  LaneListener(kQuickMaxShare, kQuickMaxShare)) {}

void GrammarServer::Run() {
  const Descriptor children = WatchChildren();
  Handle(protocol::Ping());
  while (!scheduler_.ended()) {
    Work();
    quick_lane_.Advance();
    patient_lane_.Advance();
    SendAnswers();
    scheduler_.Flush();

    std::array events = {scheduler_.interest(), quick_lane_.interest(), patient_lane_.interest(),
                         pollfd{children.get(), POLLIN, 0}};
    poll(events.data(), events.size(), CanWork() ? 0 : -1);
    signalfd_siginfo ignored{};
    while (events.back().revents != 0 && read(children.get(), &ignored, sizeof(ignored)) > 0) {
    }
    while (auto call = scheduler_.Receive<protocol::Call>()) Handle(*std::move(call));
  }
}

void GrammarServer::Handle(protocol::Call call) {
  if (auto* queries = std::get_if<std::vector<protocol::Query>>(&call)) {
    for (protocol::Query& query : *queries) requests_.Query(std::move(query));
  } else if (auto* open = std::get_if<protocol::Open>(&call)) {
    requests_.Open(std::move(*open));
  } else if (auto* source = std::get_if<protocol::Source>(&call)) {
    CompileLane& lane = quick_lane_.Wants(source->digest) ? quick_lane_ : patient_lane_;
    if (lane.Wants(source->digest)) lane.Supply(std::move(source->grammar));
  } else {
    if (const auto* close = std::get_if<protocol::Close>(&call)) requests_.Close(close->request);
    scheduler_.Send(protocol::Reply(requests_.state()));
  }
}

bool GrammarServer::CanWork() {
  return scheduler_.unsent_bytes() < kReplyBytes && requests_.has_work();
}

void GrammarServer::Work() {
  const steady_clock::time_point end = steady_clock::now() + kSlice;
  while (CanWork() && steady_clock::now() < end) requests_.RunSlice(kSlice);
}

void GrammarServer::SendAnswers() {
  if (answers_.answers.empty()) return;
  answers_.state = requests_.state();
  scheduler_.Send(protocol::Reply(std::exchange(answers_, {})));
}

CompileLane::Listener GrammarServer::LaneListener(double max_share, double max_large_share) {
  return {.has_room =
              [=, this] {
                return requests_.ShareOfGrammarsInUse() < max_share &&
                       requests_.ShareOfGrammarsInUse(/*only_large=*/true) < max_large_share;
              },
          .on_source_wanted =
              [this](const Digest& digest) {
                scheduler_.Send(protocol::Reply(protocol::SourceWanted{digest}));
              },
          .on_compiled = std::bind_front(&RequestTable::SetCompiled, &requests_)};
}

void GrammarServer::OnGrammarWanted(const Digest& digest, bool was_open) {
  quick_lane_.Add({digest, /*needs_room=*/!was_open});
}

void GrammarServer::OnGrammarUnwanted(const Digest& digest) {
  quick_lane_.Cancel(digest);
  patient_lane_.Cancel(digest);
}

void GrammarServer::OnOpened(uint64_t request, const absl::Status& status) {
  scheduler_.Send(protocol::Reply(
      protocol::Opened{request, protocol::Outcome::From(status), requests_.state()}));
}

void GrammarServer::OnMask(uint64_t request, int choice, const RequestTable::Mask& mask) {
  auto& [masks, answers, state] = answers_;
  if (mask.ok()) {
    const size_t index = std::ranges::find(masks, *mask) - masks.begin();
    if (index == masks.size()) masks.push_back(*mask);
    answers.push_back({request, choice, static_cast<uint32_t>(index)});
  } else {
    answers.push_back({request, choice, 0, protocol::Outcome::From(mask.status())});
  }
  if (answers.size() == kMaxAnswersPerReply || wire::SizeOf(masks) >= kReplyBytes) SendAnswers();
}

}  // namespace cistern
