#include "common/model/formats/catalog.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/formats/file_names.h"
#include "common/model/formats/safetensors.h"
#include "common/model/formats/torch_file.h"
#include "common/model/input_file.h"
#include "common/units.h"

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

// Merging shards into one file often leaves their index behind.
bool IsLeftOver(const fs::path& index_path) {
  const auto shards = ReadIndex(index_path);
  return shards.ok() && std::ranges::none_of(*shards, [&](const auto& shard) {
           return Exists(index_path.parent_path() / shard.first);
         });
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
    const fs::path index = dir / names->index;
    const fs::path single_file = dir / names->single_file;
    if (Exists(single_file) && (!Exists(index) || IsLeftOver(index))) {
      return ListSingleFile(single_file, read);
    }
    if (Exists(index)) return ListShards(index, read);
  }
  return absl::NotFoundError(fmt::format(
      "{}: has no {}, {} or index of either; weights must be in the safetensors format or "
      "PyTorch's",
      dir.string(), kSafetensorsNames.single_file, kTorchNames.single_file));
}

absl::StatusOr<bool> AreSameTensor(const Catalog& catalog, const Catalog::Entry& first,
                                   const Catalog::Entry& second) {
  const StoredTensor& left = first.tensor;
  const StoredTensor& right = second.tensor;
  if (left.dtype_name != right.dtype_name || left.shape != right.shape) return false;
  if (first.file == second.file && left.offset_bytes == right.offset_bytes) return true;

  constexpr int64_t kPieceBytes = 64 * kKiB;
  ASSIGN_OR_RETURN(const InputFile left_file, InputFile::Open(catalog.files[first.file]));
  ASSIGN_OR_RETURN(const InputFile right_file, InputFile::Open(catalog.files[second.file]));
  std::vector<std::byte> left_piece(kPieceBytes);
  std::vector<std::byte> right_piece(kPieceBytes);
  for (int64_t done = 0; done < left.size_bytes; done += kPieceBytes) {
    const auto size = static_cast<size_t>(std::min(kPieceBytes, left.size_bytes - done));
    RETURN_IF_ERROR(left_file.Read(left.offset_bytes + done, {left_piece.data(), size}));
    RETURN_IF_ERROR(right_file.Read(right.offset_bytes + done, {right_piece.data(), size}));
    if (std::memcmp(left_piece.data(), right_piece.data(), size) != 0) return false;
  }
  return true;
}

}  // namespace cistern
