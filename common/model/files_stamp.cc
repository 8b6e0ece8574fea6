#include "common/model/files_stamp.h"

#include <sys/stat.h>

#include <vector>

#include "common/model/formats/catalog.h"
#include "common/model/gguf/gguf_parts.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/weight_digest.h"

namespace cistern {
namespace {

absl::StatusOr<std::vector<std::filesystem::path>> FilesToStamp(
    const std::filesystem::path& model) {
  ASSIGN_OR_RETURN(const auto gguf, FindGguf(model));
  if (gguf) {
    ASSIGN_OR_RETURN(const GgufParts parts, GgufParts::Open(*gguf, GgufExtent::kWhole));
    return parts.Paths();
  }
  ASSIGN_OR_RETURN(Catalog catalog, ListTensors(model));
  catalog.files.insert(catalog.files.end(), {catalog.source, model / "config.json"});
  return std::move(catalog.files);
}

}  // namespace

uint64_t StampOfFiles(const std::filesystem::path& model_dir) {
  const auto paths = FilesToStamp(model_dir);
  if (!paths.ok()) return kNoStamp;

  // The device is left out, as each host gives a shared volume a number of its own.
  uint64_t stamp = 0;
  for (const std::filesystem::path& path : *paths) {
    struct stat info{};
    if (stat(path.c_str(), &info) != 0) return kNoStamp;
    stamp =
        HashBytes(fmt::format("{} {} {}.{} {}.{}", info.st_ino, info.st_size, info.st_mtim.tv_sec,
                              info.st_mtim.tv_nsec, info.st_ctim.tv_sec, info.st_ctim.tv_nsec),
                  stamp);
  }
  return stamp;
}

}  // namespace cistern
