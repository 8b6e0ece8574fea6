#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/hub/blob_check.h"
#include "scheduler/hub/hub_options.h"
#include "scheduler/hub/remote_file.h"

namespace cistern {

absl::Status MakeFolders(const std::filesystem::path& folder);

// The paths of the files in a folder and below it, from that folder. Empty if it cannot be read.
std::vector<std::string> FilesUnder(const std::filesystem::path& folder);

// One model's part of the cache that huggingface_hub keeps:
//
//   models--owner--name/blobs/<hash>               a file's bytes; appears only when it is whole
//                       snapshots/<commit>/<name>  a link to a blob or, without links, the file
//                       refs/<revision>            the commit that a branch or a tag last named
//                       .no_exist/<commit>/<name>  marks a file that the commit does not have
//                       .cistern/<commit>/         stand-ins for a model whose weights are not
//                       there
//   .locks/models--owner--name/<hash>.lock         held while that blob is written or linked
//
// Every argument must have passed its test in names.h. Not thread-safe.
class RepoCache {
 public:
  RepoCache(const HubOptions& options, const std::string& model_id);

  std::filesystem::path Blobs() const { return root_ / "blobs"; }
  std::filesystem::path Blob(const RemoteFile& file) const { return Blobs() / file.BlobName(); }
  std::filesystem::path Snapshot(const std::string& commit) const {
    return root_ / "snapshots" / commit;
  }

  // Holds the header of each GGUF file that has been looked at, under the file's own name.
  std::filesystem::path Headers(const std::string& commit) const {
    return root_ / ".cistern" / commit / "headers";
  }

  // The snapshot, unless that would be taken for a GGUF model. Then it is a folder with copies of
  // the snapshot's other files.
  absl::StatusOr<std::filesystem::path> WithoutGguf(const std::string& commit) const;

  std::optional<std::string> CommitOf(const std::string& revision) const;
  bool IsMarkedMissing(const std::string& commit, const std::string& name) const;

  // These two treat a damaged file as missing.
  bool Has(const std::string& commit, const std::string& name);
  bool HasBlob(const RemoteFile& file);

  bool IsDamaged(const std::string& commit, const std::string& name);
  bool IsEdited(const std::string& commit, const std::string& name);

  // These two write hints that only spare later requests, so they ignore failure, as in a read-only
  // cache.
  void SetCommitOf(const std::string& revision, const std::string& commit) const;
  void MarkMissing(const std::string& commit, const std::string& name) const;

  // Holds the blob's lock until the result is destroyed. Calls `on_wait` first if another process
  // holds it. The lock only avoids a duplicate download, so failing to get it is not an error.
  Descriptor TryToLock(const RemoteFile& file, const std::function<void()>& on_wait) const;

  // Links the blob into the snapshot. Without symbolic links it is copied, or moved if it `is_new`,
  // since no other snapshot can need it then.
  absl::Status AddToSnapshot(const RemoteFile& file, bool is_new) const;

 private:
  std::filesystem::path LinkedBlob(const std::string& commit, const std::string& name) const;
  BlobCondition Check(const std::filesystem::path& blob, const std::string& name);

  std::filesystem::path root_;
  std::filesystem::path locks_;
  bool use_symlinks_;

  // By path, inode and size, so that a blob is read once unless it is replaced.
  std::map<std::tuple<std::string, ino_t, off_t>, BlobCondition> conditions_;
};

}  // namespace cistern
