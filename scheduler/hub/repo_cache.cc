#include "scheduler/hub/repo_cache.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>
#include <utility>

#include "common/model/gguf/gguf_path.h"
#include "common/os/file.h"
#include "scheduler/hub/names.h"
#include "scheduler/hub/partial_blob.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// Replaces a file atomically: a reader sees the old text or the new. A failure leaves the old.
void TryToReplace(const fs::path& path, const std::string& text) {
  if (!MakeFolders(path.parent_path()).ok()) return;
  // A process id would not be unique among containers that share the cache.
  const fs::path temporary = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  std::ofstream out(temporary);
  out << text;
  out.close();
  if (out.fail() || rename(temporary.c_str(), path.c_str()) != 0) unlink(temporary.c_str());
}

// False if the file system has no links, or the link cannot be made for any other reason.
bool TryToLink(const std::string& target, const fs::path& link) {
  // Another process may have made the link, or it may be there and lead nowhere.
  if (symlink(target.c_str(), link.c_str()) == 0 || IsFile(link)) return true;
  unlink(link.c_str());
  return symlink(target.c_str(), link.c_str()) == 0 || IsFile(link);
}

}  // namespace

absl::Status MakeFolders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? SystemError(error.value(), folder.string()) : absl::OkStatus();
}

std::vector<std::string> FilesUnder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (IsFile(entry->path())) names.push_back(entry->path().lexically_relative(folder));
  }
  return names;
}

RepoCache::RepoCache(const HubOptions& options, const std::string& model_id)
    : root_(options.cache_dir / ("models--" + absl::StrReplaceAll(model_id, {{"/", "--"}}))),
      locks_(options.cache_dir / ".locks" / root_.filename()),
      use_symlinks_(options.use_symlinks) {}

absl::StatusOr<fs::path> RepoCache::WithoutGguf(const std::string& commit) const {
  if (const auto gguf = FindGguf(Snapshot(commit)); gguf.ok() && !*gguf) return Snapshot(commit);
  fs::path folder = Headers(commit).parent_path() / "settings";
  for (const std::string& name : FilesUnder(Snapshot(commit))) {
    const bool is_setting = name.ends_with(".json") || name.ends_with(".jinja") ||
                            name == "tokenizer.model" || name == "merges.txt";
    if (!is_setting || !IsPlainName(name)) continue;
    ASSIGN_OR_RETURN(const std::string text, ReadFile(Snapshot(commit) / name));
    TryToReplace(folder / name, text);
  }
  return folder;
}

std::optional<std::string> RepoCache::CommitOf(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit = ReadFile(root_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  if (!IsCommit(commit)) return std::nullopt;
  return commit;
}

bool RepoCache::Has(const std::string& commit, const std::string& name) {
  return IsFile(Snapshot(commit) / name) && !IsDamaged(commit, name);
}

bool RepoCache::HasBlob(const RemoteFile& file) {
  std::error_code error;
  const uintmax_t size_bytes = fs::file_size(Blob(file), error);
  if (error || (file.size_bytes && std::cmp_not_equal(size_bytes, *file.size_bytes))) return false;
  return Check(Blob(file), file.name) != BlobCondition::kDamaged;
}

bool RepoCache::IsDamaged(const std::string& commit, const std::string& name) {
  return Check(LinkedBlob(commit, name), name) == BlobCondition::kDamaged;
}

bool RepoCache::IsEdited(const std::string& commit, const std::string& name) {
  return Check(LinkedBlob(commit, name), name) == BlobCondition::kEdited;
}

bool RepoCache::IsMarkedMissing(const std::string& commit, const std::string& name) const {
  return IsFile(root_ / ".no_exist" / commit / name);
}

void RepoCache::SetCommitOf(const std::string& revision, const std::string& commit) const {
  if (CommitOf(revision) != commit) TryToReplace(root_ / "refs" / revision, commit);
}

void RepoCache::MarkMissing(const std::string& commit, const std::string& name) const {
  TryToReplace(root_ / ".no_exist" / commit / name, "");
}

Descriptor RepoCache::TryToLock(const RemoteFile& file,
                                const std::function<void()>& on_wait) const {
  MakeFolders(locks_).IgnoreError();
  const fs::path path = locks_ / (file.BlobName() + ".lock");
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664));
  // The lock file may belong to another user.
  if (!lock.valid()) lock = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    on_wait();
    while (flock(lock.get(), LOCK_EX) != 0 && errno == EINTR) continue;
  }
  return lock;
}

absl::Status RepoCache::AddToSnapshot(const RemoteFile& file, bool is_new) const {
  const fs::path path = Snapshot(file.commit) / file.name;
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  const fs::path target = Blob(file).lexically_relative(path.parent_path());
  if (IsFile(path) || (use_symlinks_ && TryToLink(target, path))) return absl::OkStatus();
  const fs::path source = is_new ? Blob(file) : NewPartialPath(Blob(file));
  std::error_code error;
  if (!is_new) fs::copy_file(Blob(file), source, error);
  if (!error) fs::rename(source, path, error);
  if (!is_new) unlink(source.c_str());
  return !error || IsFile(path) ? absl::OkStatus() : SystemError(error.value(), path.string());
}

fs::path RepoCache::LinkedBlob(const std::string& commit, const std::string& name) const {
  std::error_code error;
  const fs::path target = fs::read_symlink(Snapshot(commit) / name, error);
  return error ? fs::path() : Blobs() / target.filename();
}

BlobCondition RepoCache::Check(const fs::path& blob, const std::string& name) {
  struct stat info{};
  if (stat(blob.c_str(), &info) != 0) return BlobCondition::kIntact;
  const auto [entry, is_new] = conditions_.try_emplace({blob.string(), info.st_ino, info.st_size});
  if (is_new) entry->second = ConditionOf(blob, name);
  return entry->second;
}

}  // namespace cistern
