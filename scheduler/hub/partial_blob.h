#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/hub/remote_file.h"

namespace cistern {

// A blob on its way into the cache. It grows in a file of this writer's own, beside the blob's
// path. A lock is not relied on, because on some network file systems every process gets it.
//
// The file outlives the process, for the next writer to copy and remove. No writer can be sure that
// another has ended, so a live one may lose its file too, and must then start again.
// Not thread-safe.
class PartialBlob {
 public:
  // `remote` must outlive it.
  PartialBlob(std::filesystem::path blob, const RemoteFile& remote);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  // Starts with the most that any other writer has of the blob.
  absl::Status Open();

  int64_t size_bytes() const { return size_bytes_; }

  // Whether another writer has removed this one's file.
  bool IsLost() const;

  // DATA_LOSS if the blob would outgrow its final size.
  absl::Status Append(std::string_view bytes);

  // Back to no bytes.
  absl::Status Clear();

  // Gives the blob its own name, or is DATA_LOSS if the bytes on disk have the wrong hash.
  absl::Status Publish();

 private:
  absl::Status StartFile();
  void ResumeFrom(const std::filesystem::path& source, int64_t source_bytes);
  void RemoveOutdoneFiles(bool even_if_recent) const;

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

// Fails, naming the remedy, unless the folder's disk has this much free.
absl::Status CheckRoom(const std::filesystem::path& folder, int64_t needed_bytes);

}  // namespace cistern
