#include "common/model/formats/catalog.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/formats/file_names.h"
#include "common/model/formats/safetensors.h"
#include "common/model/formats/torch_file.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

using FileReader = absl::StatusOr<StoredTensors> (*)(const fs::path&);

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::StatusOr<Catalog> ListSingleFile(const fs::path& path, FileReader read) {
  ASSIGN_OR_RETURN(StoredTensors header, read(path));
  Catalog catalog{.source = path, .files = {path}};
  for (auto& [name, tensor] : header) catalog.entries[name].tensor = std::move(tensor);
  return catalog;
}

// The names of the tensors in each shard.
absl::StatusOr<std::map<std::string, std::vector<std::string>>> ReadIndex(const fs::path& path) {
  ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(path));
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    return Invalid("{}: weight_map is not an object", path.string());
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, value] : weight_map->get_ref<const nlohmann::json::object_t&>()) {
    const std::string shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || shard.find('/') != std::string::npos || Printable(shard) != shard) {
      return Invalid("{}: tensor {} is not mapped to a file in the same folder", path.string(),
                     Printable(name));
    }
    shards[shard].push_back(name);
  }
  return shards;
}

absl::StatusOr<Catalog> ListShards(const fs::path& index_path, FileReader read) {
  ASSIGN_OR_RETURN(const auto shards, ReadIndex(index_path));
  Catalog catalog{.source = index_path};
  for (const auto& [shard, names] : shards) {
    const int file = static_cast<int>(catalog.files.size());
    const fs::path& path = catalog.files.emplace_back(index_path.parent_path() / shard);
    ASSIGN_OR_RETURN(const StoredTensors header, read(path));
    for (const std::string& name : names) {
      const auto stored = header.find(name);
      if (stored == header.end()) {
        return Invalid("{}: tensor {} is missing, though the index puts it here", path.string(),
                       Printable(name));
      }
      catalog.entries[name] = {file, stored->second};
    }
  }
  return catalog;
}

}  // namespace

bool HasCheckpoint(const fs::path& dir) {
  return std::ranges::any_of(kCheckpointNames, [&](const CheckpointNames* names) {
    return Exists(dir / names->index) || Exists(dir / names->single_file);
  });
}

absl::StatusOr<Catalog> ListTensors(const fs::path& dir) {
  for (const CheckpointNames* names : kCheckpointNames) {
    const FileReader read = names == &kTorchNames ? ReadTorchFile : ReadSafetensorsHeader;
    if (Exists(dir / names->index)) return ListShards(dir / names->index, read);
    if (Exists(dir / names->single_file)) return ListSingleFile(dir / names->single_file, read);
  }
  return absl::NotFoundError(fmt::format(
      "{}: has no {}, {} or index of either; weights must be in the safetensors format or "
      "PyTorch's",
      dir.string(), kSafetensorsNames.single_file, kTorchNames.single_file));
}

}  // namespace cistern
