#include "scheduler/hub/resolve_model.h"

#include <optional>

#include "common/model/formats/other_layouts.h"
#include "common/model/gguf/gguf_path.h"
#include "scheduler/hub/hub_model.h"
#include "scheduler/hub/names.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// Reads "owner/name" or "owner/name:TAG". Ollama's users put the hub's name before either, and its
// tag "latest" is the same as none.
std::optional<HubName> ParseHubName(std::string_view text) {
  const size_t colon = text.find(':');
  std::string_view id = text.substr(0, colon);
  for (const std::string_view host : {"hf.co/", "huggingface.co/"}) {
    if (id.starts_with(host) && IsModelId(id.substr(host.size()))) id.remove_prefix(host.size());
  }
  if (!IsModelId(id)) return std::nullopt;
  if (colon == std::string_view::npos) return HubName{.id = std::string(id)};
  const std::string_view tag = text.substr(colon + 1);
  if (!IsPathInRepository(tag)) return std::nullopt;
  return HubName{.id = std::string(id), .tag = std::string(tag == "latest" ? "" : tag)};
}

absl::StatusOr<ResolvedModel> ResolveFile(const fs::path& path, const HubOptions& options) {
  if (!options.weights && path.filename() == "config.json") {
    return ResolvedModel{path.has_parent_path() ? path.parent_path() : "."};
  }
  if (std::error_code error; fs::is_regular_file(path, error)) {
    ASSIGN_OR_RETURN(const std::optional<fs::path> gguf, FindGguf(path));
    if (gguf) return ResolvedModel{path};
    RETURN_IF_ERROR(RefuseOtherLayouts(path));
  }
  return Invalid("{} is not a folder; give the one that holds config.json", path.string());
}

}  // namespace

absl::StatusOr<ResolvedModel> ResolveModel(const std::string& path_or_id, const HubOptions& options,
                                           const CheckBeforeWeights& check) {
  const fs::path path = path_or_id;
  const std::optional<HubName> name = ParseHubName(path_or_id);
  std::error_code error;
  if (fs::is_directory(path, error)) return ResolvedModel{path};
  if (error == std::errc::permission_denied && !name) return SystemError(error.value(), path_or_id);
  if (fs::exists(path, error)) return ResolveFile(path, options);
  if (!name && HasGgufExtension(path_or_id)) {
    return absl::NotFoundError(
        fmt::format("{}: there is no such file. For a file on the hub, write owner/name:{}",
                    path_or_id, path.filename().string()));
  }
  if (!name) {
    return absl::NotFoundError(
        fmt::format("\"{}\" is neither a folder nor a hub id of the form owner/name", path_or_id));
  }
  // Nobody names a file with a tag.
  if (name->tag.empty() && fs::is_directory(path.parent_path(), error)) {
    return absl::NotFoundError(
        fmt::format("the folder {} has no {}; if that is a hub id, run from another folder",
                    path.parent_path().string(), path.filename().string()));
  }
  return ResolveHubModel(*name, options, check);
}

}  // namespace cistern
