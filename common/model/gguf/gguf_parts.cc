#include "common/model/gguf/gguf_parts.h"

#include <optional>
#include <utility>

#include "common/model/formats/stored_tensor.h"
#include "common/model/gguf/gguf_path.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// What a file says of its place in a split model. One that is not split says nothing, or zero.
struct SplitKeys {
  int64_t number = 1;
  int64_t count = 1;
  int64_t num_tensors = 0;  // Of the whole model.

  friend bool operator==(const SplitKeys&, const SplitKeys&) = default;
};

absl::StatusOr<SplitKeys> ReadSplitKeys(const GgufFile& file) {
  ASSIGN_OR_RETURN(const int64_t count, file.Integer("split.count", 0));
  if (count == 0 || count == 1) return SplitKeys();
  ASSIGN_OR_RETURN(const int64_t index, file.Integer("split.no"));
  ASSIGN_OR_RETURN(const int64_t num_tensors, file.Integer("split.tensors.count"));
  if (count > kMaxGgufParts || index < 0 || index >= count) {
    return Invalid(
        "{}: split.no is {} and split.count is {}, but a model has at most {} parts, "
        "numbered from 0",
        file.path().string(), index, count, kMaxGgufParts);
  }
  return SplitKeys{.number = index + 1, .count = count, .num_tensors = num_tensors};
}

absl::StatusOr<SplitKeys> AddGgufPart(const fs::path& path, GgufParts& parts) {
  ASSIGN_OR_RETURN(GgufFile opened, parts.extent == GgufExtent::kWhole ? GgufFile::Open(path)
                                                                       : GgufFile::OpenStart(path));
  const auto index = static_cast<int>(parts.files.size());
  const GgufFile& file = parts.files.emplace_back(std::move(opened));
  if (parts.tensors.size() + file.header().tensors.size() > kMaxGgufTensors) {
    return Invalid("{}: the parts have over {} tensors, which is the limit", path.string(),
                   kMaxGgufTensors);
  }
  for (const auto& [name, tensor] : file.header().tensors) {
    if (parts.tensors.emplace(name, GgufParts::Entry{index, tensor}).second) continue;
    return Invalid("{} is also in {}, so the parts are not from one split; download them again",
                   parts.Describe(name), path.filename().string());
  }
  return ReadSplitKeys(file);
}

absl::Status AddLaterParts(const fs::path& first, SplitKeys expected, GgufParts& parts) {
  const fs::path named = FollowLinksToGgufPart(first);
  const std::optional<GgufPartName> name = GgufPartName::Parse(named.filename().string());
  if (!name || name->number != 1 || name->count != expected.count) {
    return Invalid(
        "{}: is part 1 of {} of a split model, so its name must end in -00001-of-{:05}.gguf, and "
        "the other parts must be beside it",
        first.string(), expected.count, expected.count);
  }
  for (int number = 2; number <= name->count; ++number) {
    const fs::path path = named.parent_path() / name->NameOfPart(number);
    const absl::StatusOr<SplitKeys> keys = AddGgufPart(path, parts);
    if (absl::IsNotFound(keys.status())) {
      return absl::NotFoundError(fmt::format("{}: is missing, and is part {} of the model's {}",
                                             path.string(), number, name->count));
    }
    RETURN_IF_ERROR(keys.status());
    expected.number = number;
    if (*keys == expected) continue;
    return Invalid(
        "{}: says that it is part {} of {} with {} tensors in all, and not part {} of {} with {}; "
        "download the parts again",
        path.string(), keys->number, keys->count, keys->num_tensors, number, expected.count,
        expected.num_tensors);
  }
  if (std::ssize(parts.tensors) == expected.num_tensors) return absl::OkStatus();
  return Invalid(
      "{}: split.tensors.count is {}, but the parts have {} tensors; download them again",
      first.string(), expected.num_tensors, parts.tensors.size());
}

}  // namespace

absl::StatusOr<GgufParts> GgufParts::Open(const fs::path& first, GgufExtent extent) {
  GgufParts parts = {.extent = extent};
  ASSIGN_OR_RETURN(const SplitKeys keys, AddGgufPart(first, parts));
  if (keys.number != 1) {
    return Invalid("{}: is part {} of {} of a split model; name the first", first.string(),
                   keys.number, keys.count);
  }
  if (keys.count > 1) RETURN_IF_ERROR(AddLaterParts(first, keys, parts));
  return parts;
}

std::vector<fs::path> GgufParts::Paths() const {
  std::vector<fs::path> paths;
  paths.reserve(files.size());
  for (const GgufFile& file : files) paths.push_back(file.path());
  return paths;
}

std::string GgufParts::Describe(const std::string& name) const {
  return fmt::format("{}: tensor {}", files[tensors.at(name).file].path().string(),
                     Printable(name));
}

absl::StatusOr<const GgufParts::Entry*> GgufParts::Get(const std::string& name) const {
  const auto found = tensors.find(name);
  if (found != tensors.end()) return &found->second;
  return Invalid("{}: tensor {} is missing", first().path().string(), name);
}

}  // namespace cistern
