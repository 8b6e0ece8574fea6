#include "common/model/tensor_matcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "common/model/spare_tensors.h"

namespace cistern {

std::vector<std::string> SpellingsOf(const Family& family, const std::string& name) {
  std::vector<std::string> spellings = {name};
  for (const auto& [listed, stored] : family.aliases) {
    if (name.starts_with(listed))
      spellings.push_back(std::string(stored) + name.substr(listed.size()));
  }
  return spellings;
}

absl::StatusOr<bool> TensorMatcher::HasHeadOfItsOwn() const {
  const Entry* table = Find(fmt::format("{}.weight", family_.tensors.embedding));
  const Entry* head = Find(HeadName());
  if (table == nullptr || head == nullptr) return false;
  ASSIGN_OR_RETURN(const bool same, AreSameTensor(catalog_, table->second, head->second));
  return !same;
}

absl::Status TensorMatcher::Claim(const Weight& weight, bool is_tied, WeightPart& part) {
  const Entry* entry = Take(part.name);
  if (is_tied) {
    const Entry* head = Take(HeadName());
    if (entry == nullptr) entry = head;
  }
  if (entry == nullptr) return RefuseMissing(part.name);
  const StoredTensor& tensor = entry->second.tensor;
  if (!tensor.format) {
    return Invalid("{} has type {}, which is not supported (supported: BF16, F16, F32)",
                   Describe(*entry), Printable(tensor.dtype_name));
  }
  std::vector<int64_t> shape = {part.tensor_rows};
  if (weight.kind == WeightKind::kMatrix) shape.push_back(weight.cols);
  if (weight.transposed) std::ranges::reverse(shape);
  if (tensor.shape != shape) {
    return Invalid("{} has shape [{}], but config.json implies [{}]", Describe(*entry),
                   fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
  }
  part.format = *tensor.format;
  part.file = entry->second.file;
  part.offset_bytes = tensor.offset_bytes + part.OffsetOf(part.first_tensor_row, 0);
  return absl::OkStatus();
}

absl::Status TensorMatcher::CheckWhatIsLeft(std::vector<std::string>& notices) const {
  constexpr size_t kMaxNamed = 4;
  std::vector<std::string> skipped;
  for (const Entry& entry : catalog_.entries) {
    if (taken_.contains(&entry)) continue;
    const SpareKind kind = KindOfSpare(entry.first, modules_, family_.buffers);
    if (kind == SpareKind::kSeparate) skipped.push_back(Printable(entry.first));
    if (kind != SpareKind::kNeeded) continue;
    return Invalid(
        "{} has no place in the model that config.json describes, and leaving it out could "
        "change the answers; use the config.json that was saved with these weights",
        Describe(entry));
  }
  if (skipped.empty()) return absl::OkStatus();
  const size_t num_named = std::min(skipped.size(), kMaxNamed);
  notices.push_back(fmt::format(
      "{}: skipping tensors that generating text does not use: {}{}", catalog_.source.string(),
      fmt::join(std::span(skipped).first(num_named), ", "),
      skipped.size() > num_named ? fmt::format(" and {} more", skipped.size() - num_named) : ""));
  return absl::OkStatus();
}

std::string TensorMatcher::HeadName() const {
  return fmt::format("{}.weight", family_.tensors.head);
}

const TensorMatcher::Entry* TensorMatcher::Find(const std::string& name) const {
  for (const std::string& spelling : SpellingsOf(family_, name)) {
    const auto found = catalog_.entries.find(spelling);
    if (found != catalog_.entries.end()) return &*found;
  }
  return nullptr;
}

const TensorMatcher::Entry* TensorMatcher::Take(const std::string& name) {
  for (const std::string& spelling : SpellingsOf(family_, name)) {
    modules_.emplace(TopModuleOf(spelling));
  }
  return *taken_.insert(Find(name)).first;
}

std::string TensorMatcher::Describe(const Entry& entry) const {
  return fmt::format("{}: tensor {}", catalog_.files[entry.second.file].string(),
                     Printable(entry.first));
}

StorageFormat CommonFormatOf(const Weight& weight) {
  if (std::ranges::count(weight.parts, StorageFormat::kQuantized, &WeightPart::format) > 0) {
    return StorageFormat::kQuantized;
  }
  const StorageFormat first = weight.parts.front().format;
  const bool uniform = std::ranges::all_of(
      weight.parts, [first](const WeightPart& part) { return part.format == first; });
  return weight.kind == WeightKind::kMatrix && uniform ? first : StorageFormat::kF32;
}

absl::Status TensorMatcher::RefuseMissing(const std::string& name) const {
  return Invalid("{}: tensor {} is missing", catalog_.source.string(), name);
}

}  // namespace cistern
