#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/hub/remote_file.h"

namespace cistern {

// A blob that is being downloaded. Each writer, which is a process, appends to a partial file of
// its own beside the blob's path. It does not rely on a lock, because on some network file systems
// every process gets the lock.
//
// A partial file outlives its process, and the next writer copies it and removes it. No writer can
// be sure that another has ended, so a live writer may have its file removed, and must then start
// again. Not thread-safe.
class PartialBlob {
 public:
  // `remote` must outlive it.
  PartialBlob(std::filesystem::path blob, const RemoteFile& remote);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  // Creates this writer's file, and resumes from the longest partial file of any other writer.
  absl::Status Open();

  int64_t size_bytes() const { return size_bytes_; }

  // Whether another writer has removed this one's file.
  bool WasRemoved() const;

  // DATA_LOSS if the blob would outgrow its final size.
  absl::Status Append(std::string_view bytes);

  // Discards the bytes so far.
  absl::Status Clear();

  // Renames the partial file to the blob's path. DATA_LOSS if the bytes on disk have the wrong
  // hash.
  absl::Status Publish();

 private:
  absl::Status StartFile();
  void ResumeFrom(const std::filesystem::path& source, int64_t source_bytes);
  void RemoveSupersededFiles(bool even_if_recent) const;

  std::filesystem::path blob_;
  const RemoteFile& remote_;
  std::filesystem::path path_;
  Descriptor file_;
  int64_t size_bytes_ = 0;
};

// A new name for a partial file of the blob.
std::filesystem::path NewPartialPath(const std::filesystem::path& blob);

// What is left to download, given the partial files that there are. Zero if the size is unknown.
int64_t BytesLeft(const std::filesystem::path& blob, const RemoteFile& remote);

// Removes the partial files of blobs that are whole, and those that have not grown for a day.
void RemoveAbandonedPartials(const std::filesystem::path& folder);

// Fails unless the folder's disk has this many bytes free. The message says what to do.
absl::Status CheckFreeSpace(const std::filesystem::path& folder, int64_t needed_bytes);

}  // namespace cistern
