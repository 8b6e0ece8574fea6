#include "scheduler/cli/hub/resolve_model.h"

#include <array>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "common/json_file.h"
#include "common/model/formats/file_names.h"
#include "scheduler/cli/hub/downloader.h"
#include "scheduler/cli/hub/names.h"
#include "scheduler/cli/hub/progress.h"
#include "scheduler/cli/hub/repo_cache.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

constexpr std::array kOptionalFiles = {"generation_config.json", "tokenizer_config.json",
                                       "special_tokens_map.json", "chat_template.jinja"};

// Makes sure that a snapshot has a file. False if there is no such file to be had.
using Provider = std::function<absl::StatusOr<bool>(const std::string& name)>;

absl::StatusOr<std::set<std::string>> ShardsIn(const fs::path& index_path) {
  ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(index_path));
  const std::string index_name = index_path.filename();
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty()) {
    return Invalid("{} has no weight_map", index_name);
  }
  std::set<std::string> shards;
  for (const nlohmann::json& shard : *weight_map) {
    const std::string* name = shard.get_ptr<const std::string*>();
    if (name == nullptr || !IsPlainName(*name)) {
      return Invalid("{} names a shard {}, which is not a plain file name", index_name,
                     shard.dump());
    }
    shards.insert(*name);
  }
  return shards;
}

// Goes through the files that a model needs. Of two that do the same job it takes one.
struct Gatherer {
  absl::Status Gather(bool weights) const {
    // Optional files come before a required one, so that a snapshot that was interrupted among them
    // does not pass for complete.
    RETURN_IF_ERROR(Require("config.json"));
    for (const char* name : kOptionalFiles) RETURN_IF_ERROR(Provide(name).status());
    RETURN_IF_ERROR(GatherTokenizer());
    return weights ? GatherWeights() : absl::OkStatus();
  }

  absl::Status GatherTokenizer() const {
    ASSIGN_OR_RETURN(const bool has_json, Provide("tokenizer.json"));
    if (has_json) return absl::OkStatus();
    RETURN_IF_ERROR(Provide("added_tokens.json").status());
    ASSIGN_OR_RETURN(const bool has_model, Provide("tokenizer.model"));
    return has_model ? absl::OkStatus() : Missing("tokenizer.json or tokenizer.model");
  }

  absl::Status GatherWeights() const {
    for (const CheckpointNames* names : kCheckpointNames) {
      ASSIGN_OR_RETURN(const bool is_one_file, Provide(names->single_file));
      if (is_one_file) return absl::OkStatus();
      ASSIGN_OR_RETURN(const bool is_sharded, Provide(names->index));
      if (!is_sharded) continue;
      ASSIGN_OR_RETURN(const std::set<std::string> shards, ShardsIn(snapshot / names->index));
      for (const std::string& shard : shards) RETURN_IF_ERROR(Require(shard));
      return absl::OkStatus();
    }
    return Missing(fmt::format("{}, {} or index of either", kSafetensorsNames.single_file,
                               kTorchNames.single_file));
  }

  absl::StatusOr<bool> Provide(const std::string& name) const {
    absl::StatusOr<bool> found = provider(name);
    if (!found.ok()) return WithContext(found.status(), name);
    return found;
  }

  absl::Status Require(const std::string& name) const {
    ASSIGN_OR_RETURN(const bool found, Provide(name));
    return found ? absl::OkStatus() : Missing(name);
  }

  absl::Status Missing(std::string_view what) const {
    return absl::NotFoundError(fmt::format("{} has no {}", owner, what));
  }

  fs::path snapshot;
  Provider provider;
  std::string_view owner;  // Of the files, for messages.
};

absl::StatusOr<fs::path> FindCachedSnapshot(const RepoCache& cache, const HubOptions& options) {
  const std::optional<std::string> commit = cache.CommitOf(options.revision);
  if (!commit) {
    return absl::NotFoundError(fmt::format("revision {} is not in the cache at {}",
                                           options.revision, options.cache_dir.string()));
  }
  const auto has = [&](const std::string& name) { return cache.Has(*commit, name); };
  const Gatherer gatherer{cache.Snapshot(*commit), has, "the cache"};
  RETURN_IF_ERROR(gatherer.Gather(options.weights));
  return cache.Snapshot(*commit);
}

absl::StatusOr<fs::path> DownloadSnapshot(Downloader& downloader, const RepoCache& cache,
                                          const HubOptions& options, bool has_fallback) {
  ASSIGN_OR_RETURN(const std::string commit, downloader.FindCommit(/*retry=*/!has_fallback));
  const auto fetch = [&](const std::string& name) { return downloader.Fetch(commit, name); };
  const Gatherer gatherer{cache.Snapshot(commit), fetch, "the model"};
  RETURN_IF_ERROR(gatherer.Gather(options.weights));

  // A revision moves only to a snapshot with weights, or it would lose the one that works offline.
  if (options.weights || !has_fallback) cache.SetCommitOf(options.revision, commit);
  return cache.Snapshot(commit);
}

absl::StatusOr<fs::path> ResolveHubModel(const std::string& model_id, const HubOptions& options) {
  if (!IsRevision(options.revision)) {
    return Invalid("\"{}\" is not a branch, a tag or a commit", options.revision);
  }
  const RepoCache cache(options.cache_dir, model_id);
  absl::StatusOr<fs::path> cached = FindCachedSnapshot(cache, options);
  if (options.offline) {
    if (!cached.ok()) return WithContext(cached.status(), "HF_HUB_OFFLINE is set");
    return cached;
  }

  DownloadProgress progress(options);
  if (!options.token_notice.empty()) progress.Say(options.token_notice);
  Downloader downloader(model_id, options, cache, progress);
  absl::StatusOr<fs::path> fresh = DownloadSnapshot(downloader, cache, options, cached.ok());
  // A refusal counts too: a gated model is often cached by one account and served by another.
  const absl::Status& failure = fresh.status();
  if (cached.ok() && (absl::IsUnavailable(failure) || absl::IsPermissionDenied(failure))) {
    progress.Say(fmt::format("Using the cached copy of {}: {}", model_id, MessageOf(failure)));
    return cached;
  }
  return fresh;
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(const std::string& folder_or_id, const HubOptions& options) {
  fs::path path = folder_or_id;
  std::error_code error;
  if (fs::is_directory(path, error)) return path;
  if (error == std::errc::permission_denied && !IsModelId(folder_or_id)) {
    return SystemError(error.value(), folder_or_id);
  }
  if (fs::exists(path, error)) {
    return Invalid("{} is a file; give the folder that holds config.json", folder_or_id);
  }
  if (!IsModelId(folder_or_id)) {
    return absl::NotFoundError(fmt::format(
        "\"{}\" is neither a folder nor a hub id of the form owner/name", folder_or_id));
  }
  if (fs::is_directory(path.parent_path(), error)) {
    return absl::NotFoundError(
        fmt::format("the folder {} has no {}; if that is a hub id, run from another folder",
                    path.parent_path().string(), path.filename().string()));
  }

  absl::StatusOr<fs::path> snapshot = ResolveHubModel(folder_or_id, options);
  if (snapshot.ok()) return snapshot;
  return WithContext(snapshot.status(), folder_or_id + " (not a folder, so taken for a hub id)");
}

}  // namespace cistern
