#include "scheduler/server/hosted_model.h"

#include <random>
#include <set>
#include <utility>

#include "common/model/gguf/gguf_path.h"
#include "common/os/system_limits.h"
#include "scheduler/engine/grammars/grammar_process.h"
#include "scheduler/server/model_hash.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;

constexpr double kCpuStepTimeoutSeconds = 300;
constexpr double kGpuStepTimeoutSeconds = 60;
constexpr milliseconds kStartUpPoll(2);

void LogBackends(const PlannedModel& model, const std::vector<BackendReport>& by_rank, Log& log) {
  for (const BackendReport& report : std::set(by_rank.begin(), by_rank.end())) {
    log.Info(model.device_summary, {{"backend", report.description}});
    if (!report.memory.empty()) log.Info(report.memory);
    if (!report.warning.empty()) log.Warning(report.warning);
  }
}

absl::StatusOr<GroupSettings> GroupSettingsFor(const HostFlags& flags, const PlannedModel& model) {
  const bool on_cpu = model.plan.capacity.device == DeviceKind::kCpu;
  const SizingFlags& sizing = flags.model.sizing;
  std::random_device random;
  std::error_code error;
  // A link such as `current` may move on to another model while this one is served.
  ASSIGN_OR_RETURN(const std::filesystem::path real_dir, RealModelPath(model.dir));
  GroupSettings group{
      .model_dir = real_dir,
      .fallback_model_dir = absolute(model.dir, error),
      .model_fingerprint = model.fingerprint,
      .capacity = model.plan.capacity,
      .workers_choose_threads = on_cpu && sizing.ranks_are_remote && !sizing.num_threads,
      .step_timeout = FromSeconds(flags.step_timeout_seconds.value_or(
          on_cpu ? kCpuStepTimeoutSeconds : kGpuStepTimeoutSeconds)),
      .scheduler_id = fmt::format("{:08x}{:08x}", random(), random())};
  ASSIGN_OR_RETURN(group.credentials, ReadCredentials(flags.worker_credential_files));
  return group;
}

std::unique_ptr<GrammarService> GrammarsFor(const PlannedModel& model, Log& log) {
  const int64_t bytes = model.plan.limits.grammar_process_bytes;
  if (bytes == 0) return nullptr;
  return MakeGrammarProcess(*model.served.tokenizer,
                            {.vocab_size = model.served.vocab_size, .memory_bytes = bytes}, log);
}

}  // namespace

absl::StatusOr<std::unique_ptr<HostedModel>> HostedModel::Create(const HostFlags& flags,
                                                                 const PlannedModel& model,
                                                                 Shutdown& shutdown, Log& log) {
  ASSIGN_OR_RETURN(GroupSettings group, GroupSettingsFor(flags, model));
  ASSIGN_OR_RETURN(
      const uint64_t settings_hash,
      HashSettings(group.model_dir, model.served, flags.model.chat, model.plan.capacity));
  for (const std::string& notice : model.layout.notices) log.Warning(notice);
  for (const std::string& notice : model.served.notices) log.Warning(notice);
  for (const std::string& notice : model.plan.notices) log.Warning(notice);
  return std::unique_ptr<HostedModel>(
      new HostedModel(flags, model, std::move(group), settings_hash, shutdown, log));
}

HostedModel::HostedModel(const HostFlags& flags, const PlannedModel& model, GroupSettings group,
                         uint64_t settings_hash, Shutdown& shutdown, Log& log)
    : shutdown_(shutdown),
      metrics_({.prefix = flags.metrics_prefix,
                .model_name = model.served.name,
                .prefix_caching = !flags.model.no_prefix_cache,
                .workers_are_local = flags.model.remote_workers.empty()},
               model.plan, log),
      memory_(model.plan.limits),
      validator_(model.served, model.plan.capacity, model.plan.limits),
      workers_({.group = std::move(group),
                .remote_addresses = flags.model.remote_workers,
                .recovery_timeout = FromSeconds(flags.recovery_timeout_seconds),
                .on_first_epoch =
                    [this, &model, &log, settings_hash](const auto& backends, uint64_t digest) {
                      identity_.Set(FullIdentityOf(settings_hash, digest));
                      LogBackends(model, backends, log);
                    }},
               log),
      grammars_(GrammarsFor(model, log)),
      engine_(
          {.capacity = model.plan.capacity,
           .cache = {.keep_idle_blocks = !flags.model.no_prefix_cache},
           .max_queued_requests = model.plan.limits.max_queued_requests,
           .grammars = grammars_.get(),
           .read_headroom_bytes =
               [&flags] {
                 return flags.model.remote_workers.empty() ? ReadHeadroomBytes("/") : std::nullopt;
               },
           .on_failure = [&shutdown](absl::Status cause) { shutdown.Request(std::move(cause)); }},
          workers_, memory_, metrics_),
      services_{model.served,      model.plan.capacity,
                model.plan.limits, validator_,
                memory_,           intake_,
                engine_,           metrics_,
                identity_} {}

std::optional<absl::Status> HostedModel::Start() {
  engine_.Start();
  for (bool starting = true; starting;) {
    starting = engine_.state() == ServerState::kStarting;
    const milliseconds wait = starting ? kStartUpPoll : milliseconds(0);
    if (std::optional<absl::Status> reason = shutdown_.WaitFor(wait)) return reason;
  }
  return std::nullopt;
}

void HostedModel::Stop(const absl::Status& reason) {
  if (std::exchange(stopped_, true)) return;
  engine_.Stop(reason);
  workers_.Close();
  grammars_.reset();
  intake_.Stop();
}

}  // namespace cistern
