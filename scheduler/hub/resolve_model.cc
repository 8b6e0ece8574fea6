#include "scheduler/hub/resolve_model.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "common/model/formats/other_layouts.h"
#include "common/model/gguf/gguf_path.h"
#include "scheduler/hub/downloader.h"
#include "scheduler/hub/model_files.h"
#include "scheduler/hub/names.h"
#include "scheduler/hub/progress.h"
#include "scheduler/hub/repo_cache.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

absl::Status RefuseAsGguf(std::string_view what) {
  return RefuseOtherLayouts(what, std::vector<std::string>{"model.gguf"});
}

// Finds the snapshot of one hub model. Used once.
class HubModel {
 public:
  HubModel(const std::string& id, const HubOptions& options, const CheckBeforeWeights& check)
      : id_(id), options_(options), check_(check), cache_(options, id), progress_(options) {}

  absl::StatusOr<fs::path> Resolve() {
    const absl::StatusOr<std::string> commit = FindUsableCommit();
    RETURN_IF_ERROR(refusal_);
    if (!commit.ok()) return Explain(commit.status());
    fs::path snapshot = cache_.Snapshot(*commit);
    const auto note_if_edited = [&](const std::string& name) {
      if (!cache_.IsEdited(*commit, name)) return;
      progress_.Say(
          fmt::format("Using {}, which differs from the hub's copy. To restore that, "
                      "delete the file that it links to.",
                      (snapshot / name).string()));
    };
    for (const char* name : {"config.json", "tokenizer.json"}) note_if_edited(name);
    std::ranges::for_each(kOptionalFiles, note_if_edited);
    return snapshot;
  }

 private:
  absl::StatusOr<std::string> FindUsableCommit() {
    if (!IsRevision(options_.revision)) {
      return Invalid("\"{}\" is not a branch, a tag or a commit", options_.revision);
    }
    absl::StatusOr<std::string> cached = FindCachedCommit();
    if (options_.offline) {
      if (!cached.ok()) return WithContext(cached.status(), "HF_HUB_OFFLINE is set");
      return cached;
    }

    if (!options_.token_notice.empty()) progress_.Say(options_.token_notice);
    Downloader downloader(id_, options_, cache_, progress_,
                          cached.ok() ? std::optional(*cached) : std::nullopt);
    absl::StatusOr<std::string> fresh = Download(downloader, cached.ok());
    if (fresh.ok() || !refusal_.ok()) return fresh;
    if (absl::IsNotFound(fresh.status()) && !(cached.ok() && downloader.saw_unconfirmed_404())) {
      refusal_ = RefuseOtherLayouts(id_, downloader.ListFiles());
      return fresh;
    }
    // The cached copy is also used if the hub denies access. A gated model is often downloaded by
    // one account and served by another.
    if (!cached.ok()) return fresh;
    progress_.Say(fmt::format("Using the cached copy of {}: {}", id_, MessageOf(fresh.status())));
    return cached;
  }

  absl::StatusOr<std::string> FindCachedCommit() {
    const std::optional<std::string> found = cache_.CommitOf(options_.revision);
    if (!found) {
      return absl::NotFoundError(fmt::format("revision {} is not in the cache at {}",
                                             options_.revision, options_.cache_dir.string()));
    }
    const std::string& commit = *found;
    if (options_.offline && cache_.Has(commit, kAdapterFile)) {
      refusal_ = RefuseOtherLayouts(id_, std::vector<std::string>{kAdapterFile});
    }
    const auto has = [&](const std::string& name) -> absl::StatusOr<bool> {
      if (!cache_.IsDamaged(commit, name)) return cache_.Has(commit, name);
      return absl::DataLossError(
          "the cached copy is damaged; a start that can reach the hub will replace it");
    };
    const ModelFiles files{cache_.Snapshot(commit), has, has, "the cache"};
    RETURN_IF_ERROR(files.FetchSettings(/*needs_tokenizer=*/options_.weights));
    if (options_.weights) RETURN_IF_ERROR(files.FindWeights().status());
    return commit;
  }

  absl::StatusOr<std::string> Download(Downloader& downloader, bool has_fallback) {
    ASSIGN_OR_RETURN(std::string commit, downloader.FindCommit());
    const ModelFiles files{
        cache_.Snapshot(commit), [&](const std::string& name) { return downloader.Exists(name); },
        [&](const std::string& name) { return downloader.Fetch(name); }, "the model"};
    RETURN_IF_ERROR(files.FetchSettings(/*needs_tokenizer=*/options_.weights));
    if (options_.weights) {
      ASSIGN_OR_RETURN(const std::set<std::string> weights, files.FindWeights());
      const auto is_cached = [&](const std::string& name) { return cache_.Has(commit, name); };
      if (!std::ranges::all_of(weights, is_cached)) {
        ASSIGN_OR_RETURN(const DownloadSize size, downloader.SizeOf(weights));
        if (check_) RETURN_IF_ERROR(refusal_ = check_(files.snapshot, size.total_bytes));
        RETURN_IF_ERROR(CheckFreeSpace(files.snapshot, size.left_bytes));
        RETURN_IF_ERROR(files.Fetch(weights));
      }
      RemoveAbandonedPartials(cache_.Blobs());
    }
    // Point the revision at a snapshot without weights only if it has no complete one. Otherwise
    // the snapshot that works offline would be lost.
    if (options_.weights || !has_fallback) cache_.SetCommitOf(options_.revision, commit);
    return commit;
  }

  absl::Status Explain(const absl::Status& failure) const {
    std::string message =
        fmt::format("{} (not a folder, so taken for a hub id): {}", id_, MessageOf(failure));
    // When the repository's files cannot be seen, its name may still tell why it would not load.
    if (absl::EndsWithIgnoreCase(id_, "gguf") &&
        (absl::IsNotFound(failure) || absl::IsPermissionDenied(failure))) {
      message += fmt::format(". {}", MessageOf(RefuseAsGguf("Going by its name")));
    }
    return {failure.code(), message};
  }

  const std::string& id_;
  const HubOptions& options_;
  const CheckBeforeWeights& check_;
  RepoCache cache_;
  DownloadProgress progress_;
  absl::Status refusal_;  // Why the model cannot be served, as opposed to a failure to fetch it.
};

// "model.gguf" anywhere, or "owner/name:Q4_K_M" as llama.cpp and Ollama write it.
bool LooksLikeGguf(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos) return absl::EndsWithIgnoreCase(text, ".gguf");
  const std::string tag = absl::AsciiStrToUpper(text.substr(colon + 1));
  const size_t q = tag.find('Q');
  const bool is_quantisation = q != std::string::npos && absl::ascii_isdigit(tag[q + 1]);
  return is_quantisation || tag.ends_with("F16") || tag.ends_with("GGUF") ||
         absl::EndsWithIgnoreCase(text.substr(0, colon), "gguf");
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(const std::string& folder_or_id, const HubOptions& options,
                                      const CheckBeforeWeights& check) {
  fs::path path = folder_or_id;
  std::error_code error;
  if (fs::is_directory(path, error)) return path;
  if (error == std::errc::permission_denied && !IsModelId(folder_or_id)) {
    return SystemError(error.value(), folder_or_id);
  }
  if (fs::exists(path, error)) {
    if (!options.weights && path.filename() == "config.json") {
      return path.has_parent_path() ? path.parent_path() : ".";
    }
    if (fs::is_regular_file(path, error)) {
      ASSIGN_OR_RETURN(const std::optional<fs::path> gguf, FindGguf(path));
      if (gguf) return path;
      RETURN_IF_ERROR(RefuseOtherLayouts(path));
    }
    return Invalid("{} is not a folder; give the one that holds config.json", folder_or_id);
  }
  if (!IsModelId(folder_or_id)) {
    if (LooksLikeGguf(folder_or_id)) return RefuseAsGguf(folder_or_id);
    return absl::NotFoundError(fmt::format(
        "\"{}\" is neither a folder nor a hub id of the form owner/name", folder_or_id));
  }
  if (fs::is_directory(path.parent_path(), error)) {
    return absl::NotFoundError(
        fmt::format("the folder {} has no {}; if that is a hub id, run from another folder",
                    path.parent_path().string(), path.filename().string()));
  }
  return HubModel(folder_or_id, options, check).Resolve();
}

}  // namespace cistern
