#include "scheduler/hub/hub_model.h"

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "common/model/formats/catalog.h"
#include "common/model/formats/file_formats.h"
#include "common/model/formats/other_layouts.h"
#include "common/model/gguf/gguf_path.h"
#include "scheduler/hub/downloader.h"
#include "scheduler/hub/gguf_tags.h"
#include "scheduler/hub/header_download.h"
#include "scheduler/hub/model_files.h"
#include "scheduler/hub/names.h"
#include "scheduler/hub/progress.h"
#include "scheduler/hub/repo_cache.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// The files of which a checkpoint in any other format than GGUF has one.
std::vector<std::string> CheckpointFileNames() {
  std::vector<std::string> names;
  for (const FileFormat* format : kFileFormats) {
    names.insert(names.end(), {format->single_file, format->index});
  }
  return names;
}

// Finds the files of one hub model. Used once.
class HubModel {
 public:
  HubModel(const HubName& name, const HubOptions& options, const CheckBeforeWeights& check)
      : id_(name.id),
        tag_(name.tag),
        options_(options),
        check_(check),
        cache_(options, name.id),
        progress_(options) {}

  absl::StatusOr<ResolvedModel> Resolve() {
    const absl::StatusOr<Found> found = FindUsable();
    RETURN_IF_ERROR(refusal_);
    if (!found.ok()) {
      return WithContext(found.status(), tag_.empty()
                                             ? id_ + " (not a folder, so taken for a hub id)"
                                             : FullName());
    }
    if (found->gguf) return *found->gguf;
    const auto note_if_edited = [&](const std::string& name) {
      if (!cache_.IsEdited(found->commit, name)) return;
      progress_.Say(
          fmt::format("Using {}, which differs from the hub's copy. To restore that, "
                      "delete the file that it links to.",
                      (cache_.Snapshot(found->commit) / name).string()));
    };
    for (const char* name : {"config.json", "tokenizer.json"}) note_if_edited(name);
    std::ranges::for_each(kOptionalFiles, note_if_edited);
    ASSIGN_OR_RETURN(fs::path folder, cache_.WithoutGguf(found->commit));
    return ResolvedModel{std::move(folder)};
  }

 private:
  struct Found {
    std::string commit;
    std::optional<ResolvedModel> gguf;  // If unset, the model is the commit's snapshot.
  };

  std::string FullName() const { return tag_.empty() ? id_ : fmt::format("{}:{}", id_, tag_); }

  absl::StatusOr<Found> FindUsable() {
    if (!IsRevision(options_.revision)) {
      return Invalid("\"{}\" is not a branch, a tag or a commit", options_.revision);
    }
    absl::StatusOr<Found> cached = FindCached();
    if (options_.offline) {
      if (!cached.ok()) return WithContext(cached.status(), "HF_HUB_OFFLINE is set");
      return cached;
    }

    if (!options_.token_notice.empty()) progress_.Say(options_.token_notice);
    Downloader downloader(id_, options_, cache_, progress_,
                          cached.ok() ? std::optional(cached->commit) : std::nullopt);
    absl::StatusOr<Found> fresh =
        tag_.empty() ? DownloadFolder(downloader) : DownloadGguf(downloader);
    const auto is_missing = [&] {
      return absl::IsNotFound(fresh.status()) && !(cached.ok() && downloader.saw_unconfirmed_404());
    };
    // Only a list of the files shows that a repository has GGUF files and no other weights.
    if (tag_.empty() && refusal_.ok() &&
        (absl::IsNotFound(fresh.status()) || (fresh.ok() && !options_.weights))) {
      const std::vector<std::string> names = downloader.TryToListFiles();
      if (HasOnlyGgufWeights(names) || (names.empty() && cached.ok() && cached->gguf)) {
        fresh = DownloadGguf(downloader);
      } else if (is_missing()) {
        refusal_ = RefuseOtherLayouts(id_, names);
      }
    }
    if (fresh.ok() || !refusal_.ok() || !cached.ok() || is_missing()) return fresh;
    // The cached copy is also used if the hub denies access. A gated model is often downloaded by
    // one account and served by another.
    progress_.Say(
        fmt::format("Using the cached copy of {}: {}", FullName(), MessageOf(fresh.status())));
    return cached;
  }

  absl::StatusOr<Found> FindCached() {
    const std::optional<std::string> found = cache_.CommitOf(options_.revision);
    if (!found) {
      return absl::NotFoundError(fmt::format("revision {} is not in the cache at {}",
                                             options_.revision, options_.cache_dir.string()));
    }
    const std::string& commit = *found;
    const auto has = [&](const std::string& name) -> absl::StatusOr<bool> {
      if (!cache_.IsDamaged(commit, name)) return cache_.Has(commit, name);
      return absl::DataLossError(
          "the cached copy is damaged; a start that can reach the hub will replace it");
    };
    const ModelFiles files{cache_.Snapshot(commit), has, has, "the cache"};
    if (!tag_.empty() || IsKnownToHaveOnlyGguf(commit)) return FindCachedGguf(commit, files);
    if (options_.offline && cache_.Has(commit, kAdapterFile)) {
      refusal_ = RefuseOtherLayouts(id_, std::vector<std::string>{kAdapterFile});
    }
    RETURN_IF_ERROR(files.FetchSettings(/*needs_tokenizer=*/options_.weights));
    if (options_.weights) RETURN_IF_ERROR(files.FindWeights().status());
    return Found{commit};
  }

  // A cached GGUF file must not stand in for other weights that were never downloaded.
  bool IsKnownToHaveOnlyGguf(const std::string& commit) const {
    const auto lacks = [&](const std::string& name) {
      return cache_.IsMarkedMissing(commit, name);
    };
    return std::ranges::all_of(CheckpointFileNames(), lacks) &&
           (HasOnlyGgufWeights(FilesUnder(cache_.Snapshot(commit))) ||
            HasOnlyGgufWeights(FilesUnder(cache_.Headers(commit))));
  }

  absl::StatusOr<Found> FindCachedGguf(const std::string& commit, const ModelFiles& files) {
    const absl::StatusOr<std::vector<std::string>> parts =
        ChooseGgufFiles(FilesUnder(files.snapshot), tag_, "the cache");
    absl::Status status = parts.ok() ? files.Fetch({parts->begin(), parts->end()}) : parts.status();
    if (status.ok()) return Found{commit, ResolvedModel{files.snapshot / parts->front()}};
    if (options_.weights) return status;

    const fs::path folder = cache_.Headers(commit);
    const std::vector<std::string> names = FilesUnder(folder);
    const absl::StatusOr<std::vector<std::string>> headers =
        ChooseGgufFiles(names, tag_, "the cache");
    const auto has = [&](const std::string& name) { return std::ranges::count(names, name) > 0; };
    if (!headers.ok() || !std::ranges::all_of(*headers, has)) return status;
    return Found{commit, ResolvedModel{folder / headers->front(), /*has_only_headers=*/true}};
  }

  ModelFiles FilesFrom(Downloader& downloader, const std::string& commit) const {
    return {cache_.Snapshot(commit),
            [&](const std::string& name) { return downloader.Exists(name); },
            [&](const std::string& name) { return downloader.Fetch(name); }, "the model"};
  }

  absl::StatusOr<Found> DownloadFolder(Downloader& downloader) {
    ASSIGN_OR_RETURN(const std::string commit, downloader.FindCommit("config.json"));
    const ModelFiles files = FilesFrom(downloader, commit);
    RETURN_IF_ERROR(files.FetchSettings(/*needs_tokenizer=*/options_.weights));
    if (options_.weights) {
      ASSIGN_OR_RETURN(const std::set<std::string> weights, files.FindWeights());
      RETURN_IF_ERROR(
          DownloadWeights(downloader, commit, weights, [&] { return cache_.WithoutGguf(commit); }));
    }
    PointRevisionAt(commit);
    return Found{commit};
  }

  absl::StatusOr<std::vector<std::string>> ChooseGgufOnHub(Downloader& downloader) {
    absl::StatusOr<std::vector<std::string>> names = downloader.ListFiles();
    if (absl::IsUnimplemented(names.status())) {
      if (!HasGgufExtension(tag_)) {
        return absl::UnimplementedError(fmt::format(
            "{}; give the GGUF file's whole name as the tag", MessageOf(names.status())));
      }
      names = std::vector{tag_};
    }
    RETURN_IF_ERROR(names.status());
    return ChooseGgufFiles(*names, tag_, "the model");
  }

  absl::StatusOr<Found> DownloadGguf(Downloader& downloader) {
    ASSIGN_OR_RETURN(const std::vector<std::string> parts, ChooseGgufOnHub(downloader));
    ASSIGN_OR_RETURN(const std::string commit, downloader.FindCommit(parts.front()));
    if (tag_.empty()) {
      for (const std::string& name : CheckpointFileNames()) cache_.MarkMissing(commit, name);
    }
    const auto download_headers = [&]() -> absl::StatusOr<fs::path> {
      for (const std::string& part : parts) {
        RETURN_IF_ERROR(DownloadGgufHeader(downloader, part, cache_.Headers(commit) / part));
      }
      return cache_.Headers(commit) / parts.front();
    };
    ResolvedModel model{cache_.Snapshot(commit) / parts.front()};
    const std::set<std::string> weights(parts.begin(), parts.end());
    if (options_.weights) {
      RETURN_IF_ERROR(DownloadWeights(downloader, commit, weights, download_headers));
    } else if (!AreCached(commit, weights)) {
      ASSIGN_OR_RETURN(model.path, download_headers());
      model.has_only_headers = true;
    }
    PointRevisionAt(commit);
    return Found{commit, std::move(model)};
  }

  // A commit whose weights were not asked for must not take the place of one that has weights, or
  // the snapshot that works offline would be lost.
  void PointRevisionAt(const std::string& commit) const {
    const std::optional<std::string> current = cache_.CommitOf(options_.revision);
    if (!options_.weights && current) {
      const fs::path snapshot = cache_.Snapshot(*current);
      if (HasCheckpoint(snapshot) || HasOnlyGgufWeights(FilesUnder(snapshot))) return;
    }
    cache_.SetCommitOf(options_.revision, commit);
  }

  bool AreCached(const std::string& commit, const std::set<std::string>& names) {
    return std::ranges::all_of(names,
                               [&](const std::string& name) { return cache_.Has(commit, name); });
  }

  // `preview` gives what `check_` is to look at.
  absl::Status DownloadWeights(Downloader& downloader, const std::string& commit,
                               const std::set<std::string>& weights,
                               absl::FunctionRef<absl::StatusOr<fs::path>()> preview) {
    if (!AreCached(commit, weights)) {
      ASSIGN_OR_RETURN(const DownloadSize size, downloader.SizeOf(weights));
      if (check_) {
        ASSIGN_OR_RETURN(const fs::path model, preview());
        RETURN_IF_ERROR(refusal_ = check_(model, size.total_bytes));
      }
      RETURN_IF_ERROR(MakeFolders(cache_.Snapshot(commit)));
      RETURN_IF_ERROR(CheckFreeSpace(cache_.Snapshot(commit), size.left_bytes));
      RETURN_IF_ERROR(FilesFrom(downloader, commit).Fetch(weights));
    }
    RemoveAbandonedPartials(cache_.Blobs());
    return absl::OkStatus();
  }

  const std::string& id_;
  const std::string& tag_;
  const HubOptions& options_;
  const CheckBeforeWeights& check_;
  RepoCache cache_;
  DownloadProgress progress_;
  absl::Status refusal_;  // Why the model cannot be served, as opposed to a failure to fetch it.
};

}  // namespace

absl::StatusOr<ResolvedModel> ResolveHubModel(const HubName& name, const HubOptions& options,
                                              const CheckBeforeWeights& check) {
  return HubModel(name, options, check).Resolve();
}

}  // namespace cistern
