#include "scheduler/hub/model_files.h"

#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/formats/file_names.h"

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

absl::StatusOr<bool> Ask(const ModelFiles::Question& question, const std::string& name) {
  absl::StatusOr<bool> found = question(name);
  if (!found.ok()) return WithContext(found.status(), name);
  return found;
}

absl::Status Missing(std::string_view owner, std::string_view what) {
  return absl::NotFoundError(fmt::format("{} has no {}", owner, what));
}

// False if there is none.
absl::StatusOr<bool> GatherTokenizer(const ModelFiles::Question& provide) {
  for (const char* name : {"tokenizer.json", "tokenizer.model"}) {
    ASSIGN_OR_RETURN(const bool found, Ask(provide, name));
    if (found) return true;
  }
  ASSIGN_OR_RETURN(const bool has_vocabulary, Ask(provide, "vocab.json"));
  if (!has_vocabulary) return false;
  return Ask(provide, "merges.txt");
}

}  // namespace

absl::Status ModelFiles::GatherSettings(bool needs_tokenizer) const {
  // Optional files come before a required one, so that a snapshot that was interrupted among them
  // does not pass for one that can be served.
  RETURN_IF_ERROR(Gather({"config.json"}));
  for (const char* name : kOptionalFiles) RETURN_IF_ERROR(Ask(provide, name).status());
  ASSIGN_OR_RETURN(const bool has_tokenizer, GatherTokenizer(provide));
  if (has_tokenizer || !needs_tokenizer) return absl::OkStatus();
  return Missing(owner, "tokenizer.json or tokenizer.model, nor vocab.json with merges.txt");
}

absl::StatusOr<std::set<std::string>> ModelFiles::FindWeights() const {
  for (const CheckpointNames* names : kCheckpointNames) {
    ASSIGN_OR_RETURN(const bool is_one_file, Ask(exists, names->single_file));
    if (is_one_file) return std::set<std::string>{names->single_file};
    ASSIGN_OR_RETURN(const bool is_sharded, Ask(provide, names->index));
    if (!is_sharded) continue;
    ASSIGN_OR_RETURN(std::set<std::string> shards, ShardsIn(snapshot / names->index));
    for (const std::string& shard : shards) {
      ASSIGN_OR_RETURN(const bool found, Ask(exists, shard));
      if (!found) return Missing(owner, shard);
    }
    return shards;
  }
  return Missing(owner, fmt::format("{}, {} or index of either", kSafetensorsNames.single_file,
                                    kTorchNames.single_file));
}

absl::Status ModelFiles::Gather(const std::set<std::string>& names) const {
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(const bool found, Ask(provide, name));
    if (!found) return Missing(owner, name);
  }
  return absl::OkStatus();
}

}  // namespace cistern
