#include "scheduler/hub/header_download.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "common/model/gguf/gguf_file.h"
#include "common/units.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFirstRangeBytes = 64 * kKiB;

// Returns the header's size. The parser's own limit on that ends the loop.
absl::StatusOr<int64_t> FillWithHeader(Downloader& downloader, const RemoteFile& file,
                                       const fs::path& path) {
  const int64_t whole_bytes = file.size_bytes.value_or(GgufFile::kUnknownSize);
  std::ofstream out(path, std::ios::binary);
  const auto append = [&](std::string_view bytes) {
    out << bytes << std::flush;
    return out.fail() ? SystemError(errno, path.string()) : absl::OkStatus();
  };
  RETURN_IF_ERROR(append(""));
  for (int64_t begin = 0;;) {
    const int64_t end = std::min(std::max(2 * begin, kFirstRangeBytes), whole_bytes);
    RETURN_IF_ERROR(downloader.ReadRange(file, begin, end, append));
    ASSIGN_OR_RETURN(const InputFile start, InputFile::Open(path));
    const bool is_whole = start.size_bytes() < end || end == whole_bytes;
    const absl::StatusOr<GgufHeader> header =
        ParseGgufHeader(start, is_whole ? start.size_bytes() : whole_bytes);
    if (header.ok()) return header->size_bytes;
    if (is_whole || !absl::IsOutOfRange(header.status())) return header.status();
    begin = end;
  }
}

absl::Status SaveHeader(Downloader& downloader, const RemoteFile& file, const fs::path& temporary,
                        const fs::path& target) {
  ASSIGN_OR_RETURN(const int64_t size_bytes, FillWithHeader(downloader, file, temporary));
  std::error_code error;
  fs::resize_file(temporary, size_bytes, error);
  if (!error) fs::rename(temporary, target, error);
  return error ? SystemError(error.value(), target.string()) : absl::OkStatus();
}

}  // namespace

absl::Status DownloadGgufHeader(Downloader& downloader, const std::string& name,
                                const fs::path& target) {
  ASSIGN_OR_RETURN(const RemoteFile file, downloader.Describe(name));
  if (!file.exists) return absl::NotFoundError("the model has no " + name);
  RETURN_IF_ERROR(MakeFolders(target.parent_path()));
  RemoveAbandonedPartials(target.parent_path());
  const fs::path temporary = NewPartialPath(target.string() + ".header");
  const absl::Status status = SaveHeader(downloader, file, temporary, target);
  if (!status.ok()) unlink(temporary.c_str());
  return WithContext(status, name);
}

}  // namespace cistern
