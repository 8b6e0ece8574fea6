#include "common/model/files_stamp.h"

#include <sys/stat.h>

#include <vector>

#include "common/model/formats/catalog.h"
#include "common/model/weight_digest.h"

namespace cistern {

uint64_t StampOfFiles(const std::filesystem::path& model_dir) {
  const absl::StatusOr<Catalog> catalog = ListTensors(model_dir);
  if (!catalog.ok()) return kNoStamp;
  std::vector<std::filesystem::path> paths = catalog->files;
  paths.insert(paths.end(), {catalog->source, model_dir / "config.json"});

  // The device is left out, as each host gives a shared volume a number of its own.
  uint64_t stamp = 0;
  for (const std::filesystem::path& path : paths) {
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
