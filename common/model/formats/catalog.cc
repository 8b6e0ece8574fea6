#include "common/model/formats/catalog.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/formats/file_formats.h"
#include "common/model/input_file.h"
#include "common/units.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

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

// Loaders differ in which of two copies they take, so the copies must be the same.
absl::Status AddShard(const fs::path& path, FileReader read, Catalog& catalog) {
  ASSIGN_OR_RETURN(const StoredTensors header, read(path));
  const int file = static_cast<int>(catalog.files.size());
  catalog.files.push_back(path);
  for (const auto& [name, tensor] : header) {
    const Catalog::Entry entry = {file, tensor};
    const auto [listed, is_new] = catalog.entries.emplace(name, entry);
    if (is_new) continue;
    ASSIGN_OR_RETURN(const bool same, AreSameTensor(catalog, listed->second, entry));
    if (same) continue;
    return Invalid(
        "{}: tensor {} is also in {} with other values, so the shards are from different saves; "
        "save or download the model again into an empty folder",
        path.string(), Printable(name), catalog.files[listed->second.file].filename().string());
  }
  return absl::OkStatus();
}

// As in transformers, the index names the shards, and every tensor in them counts.
absl::StatusOr<Catalog> ListShards(const fs::path& index_path, FileReader read) {
  ASSIGN_OR_RETURN(const auto shards, ReadIndex(index_path));
  const fs::path dir = index_path.parent_path();
  Catalog catalog{.source = index_path};
  for (const auto& [shard, names] : shards) RETURN_IF_ERROR(AddShard(dir / shard, read, catalog));
  for (const auto& [shard, names] : shards) {
    for (const std::string& name : names) {
      if (catalog.entries.contains(name)) continue;
      return Invalid("{}: tensor {} is missing, though the index puts it here",
                     (dir / shard).string(), Printable(name));
    }
  }
  return catalog;
}

// Merging shards into one file often leaves only their index behind.
bool HasAnyShard(const fs::path& index_path) {
  const auto shards = ReadIndex(index_path);
  return shards.ok() && std::ranges::any_of(*shards, [&](const auto& shard) {
           const fs::path path = index_path.parent_path() / shard.first;
           return shard.first + ".index.json" != index_path.filename() && Exists(path);
         });
}

}  // namespace

bool HasCheckpoint(const fs::path& dir) {
  return std::ranges::any_of(kFileFormats, [&](const FileFormat* format) {
    return Exists(dir / format->index) || Exists(dir / format->single_file);
  });
}

absl::StatusOr<Catalog> ListTensors(const fs::path& dir) {
  for (const FileFormat* format : kFileFormats) {
    const fs::path index = dir / format->index;
    const fs::path single_file = dir / format->single_file;
    if (Exists(single_file)) {
      ASSIGN_OR_RETURN(Catalog catalog, ListSingleFile(single_file, format->read));
      if (HasAnyShard(index)) {
        catalog.notices.push_back(fmt::format(
            "{} is loaded, as in transformers, and not the shards that {} names; move it away to "
            "load those",
            single_file.string(), format->index));
      }
      return catalog;
    }
    if (Exists(index)) return ListShards(index, format->read);
  }
  return absl::NotFoundError(fmt::format(
      "{}: has no {}, {} or index of either; weights must be in the safetensors format, "
      "PyTorch's or GGUF",
      dir.string(), kSafetensorsFormat.single_file, kTorchFormat.single_file));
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
