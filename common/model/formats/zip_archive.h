// The directory of a zip file, with zip64's sizes. It finds entries that are stored as they are, so
// that they can be read in place, and inflates nothing.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "common/model/input_file.h"
#include "common/status.h"

namespace cistern {

// Errors do not name the path. The file must outlive it.
class ZipArchive {
 public:
  // Lies wholly inside the file.
  struct Extent {
    int64_t offset_bytes = 0;
    int64_t size_bytes = 0;
  };

  static absl::StatusOr<ZipArchive> Open(const InputFile& file);

  // Of the first entry, with its slash: "archive/".
  const std::string& folder() const { return folder_; }

  // NOT_FOUND if there is no such entry. One that is compressed or encrypted is refused.
  absl::StatusOr<Extent> Find(const std::string& name) const;

  // An entry's contents, if they are no more than `max_bytes`.
  absl::StatusOr<std::string> Read(const std::string& name, int64_t max_bytes) const;

 private:
  struct Entry {
    bool is_stored = false;
    uint64_t size_bytes = 0;
    uint64_t header_offset = 0;
  };

  explicit ZipArchive(const InputFile& file) : file_(&file) {}

  absl::Status ReadDirectory(std::string_view directory);

  const InputFile* file_;
  std::string folder_;
  std::map<std::string, Entry> entries_;
};

}  // namespace cistern
