#include "scheduler/hub/model_files.h"

#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/formats/file_formats.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::set<std::string>> ShardsIn(const fs::path& index_path) {
  ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(index_path));
  const std::string index_name = index_path.filename();
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty()) {
    return Invalid("{} has no weight_map", index_name);
  }
  std::set<std::string> shards;
  for (const nlohmann::json& shard : *weight_map) {
    const std::string* name = shard.get_ptr<const std::string*>();
    if (name == nullptr || !IsPlainName(*name)) {
      return Invalid("{} names a shard {}, which is not a plain file name", index_name,
                     shard.dump());
    }
    shards.insert(*name);
  }
  return shards;
}

absl::StatusOr<bool> LookUp(const ModelFiles::Lookup& lookup, const std::string& name) {
  absl::StatusOr<bool> found = lookup(name);
  if (!found.ok()) return WithContext(found.status(), name);
  return found;
}

absl::Status Missing(std::string_view source_name, std::string_view what) {
  return absl::NotFoundError(fmt::format("{} has no {}", source_name, what));
}

// Returns false if the model has no tokenizer.
absl::StatusOr<bool> FetchTokenizer(const ModelFiles::Lookup& fetch) {
  for (const char* name : {"tokenizer.json", "tokenizer.model"}) {
    ASSIGN_OR_RETURN(const bool found, LookUp(fetch, name));
    if (found) return true;
  }
  ASSIGN_OR_RETURN(const bool has_vocabulary, LookUp(fetch, "vocab.json"));
  if (!has_vocabulary) return false;
  return LookUp(fetch, "merges.txt");
}

}  // namespace

absl::Status ModelFiles::FetchSettings(bool needs_tokenizer) const {
  // The optional files are fetched before the tokenizer, which is required. So a download that is
  // interrupted among them does not look like a complete snapshot.
  RETURN_IF_ERROR(Fetch({"config.json"}));
  for (const char* name : kOptionalFiles) RETURN_IF_ERROR(LookUp(fetch, name).status());
  ASSIGN_OR_RETURN(const bool has_tokenizer, FetchTokenizer(fetch));
  if (has_tokenizer || !needs_tokenizer) return absl::OkStatus();
  return Missing(source_name, "tokenizer.json or tokenizer.model, nor vocab.json with merges.txt");
}

absl::StatusOr<std::set<std::string>> ModelFiles::FindWeights() const {
  for (const FileFormat* format : kFileFormats) {
    ASSIGN_OR_RETURN(const bool is_one_file, LookUp(exists, format->single_file));
    if (is_one_file) return std::set<std::string>{format->single_file};
    ASSIGN_OR_RETURN(const bool is_sharded, LookUp(fetch, format->index));
    if (!is_sharded) continue;
    ASSIGN_OR_RETURN(std::set<std::string> shards, ShardsIn(snapshot / format->index));
    for (const std::string& shard : shards) {
      ASSIGN_OR_RETURN(const bool found, LookUp(exists, shard));
      if (!found) return Missing(source_name, shard);
    }
    return shards;
  }
  return Missing(source_name,
                 fmt::format("{}, {} or index of either", kSafetensorsFormat.single_file,
                             kTorchFormat.single_file));
}

absl::Status ModelFiles::Fetch(const std::set<std::string>& names) const {
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(const bool found, LookUp(fetch, name));
    if (!found) return Missing(source_name, name);
  }
  return absl::OkStatus();
}

}  // namespace cistern
