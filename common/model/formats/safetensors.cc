#include "common/model/formats/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <span>

#include "common/json_file.h"
#include "common/model/input_file.h"
#include "common/units.h"

namespace cistern {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "The format is little-endian.");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr int64_t kMaxHeaderBytes = 2 * kMiB;  // About 17,000 tensors.

// Where the data begins. Needs only the first kLengthBytes of the file.
absl::StatusOr<int64_t> FindData(std::string_view file_start, int64_t file_bytes) {
  if (std::ssize(file_start) < kLengthBytes) return Invalid("cut short at {} bytes", file_bytes);
  RETURN_IF_ERROR(RefuseLfsPointer(file_start));
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file_start.data(), kLengthBytes);
  if (header_bytes > kMaxHeaderBytes) {
    return Invalid("not a safetensors file, or its header of {} bytes is over the limit of {}",
                   header_bytes, kMaxHeaderBytes);
  }
  const int64_t data_offset = kLengthBytes + static_cast<int64_t>(header_bytes);
  if (data_offset > file_bytes) return Invalid("cut short at {} bytes, in its header", file_bytes);
  return data_offset;
}

absl::StatusOr<std::vector<int64_t>> ReadSizes(const Json& entry, std::string_view field) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() < uint64_t{1} << 60;
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    return Invalid("{} is not a list of sizes", field);
  }
  return list->get<std::vector<int64_t>>();
}

std::optional<StorageFormat> FormatNamed(std::string_view name) {
  if (name == "BF16") return StorageFormat::kBf16;
  if (name == "F16") return StorageFormat::kF16;
  if (name == "F32") return StorageFormat::kF32;
  return std::nullopt;
}

bool ShapeFills(std::span<const int64_t> shape, StorageFormat format, int64_t size_bytes) {
  int64_t bytes = BytesOf(format, 1);
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return false;
  }
  return bytes == size_bytes;
}

absl::StatusOr<StoredTensor> ParseTensor(const Json& entry, int64_t data_offset) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) return Invalid("dtype is not a string");
  StoredTensor tensor{.dtype_name = dtype->get<std::string>()};
  tensor.format = FormatNamed(tensor.dtype_name);
  ASSIGN_OR_RETURN(tensor.shape, ReadSizes(entry, "shape"));

  ASSIGN_OR_RETURN(const std::vector<int64_t> range, ReadSizes(entry, "data_offsets"));
  if (range.size() != 2 || range[0] > range[1]) return Invalid("data_offsets is not a range");
  tensor.offset_bytes = data_offset + range[0];
  tensor.size_bytes = range[1] - range[0];
  if (tensor.format && !ShapeFills(tensor.shape, *tensor.format, tensor.size_bytes)) {
    return Invalid("{} bytes do not match its shape and type", tensor.size_bytes);
  }
  return tensor;
}

absl::Status RefuseSpareBytes(int64_t begin, int64_t end) {
  return Invalid(
      "no tensor covers the {} bytes from byte {}, so the file is damaged; download it again",
      end - begin, begin);
}

// The tensors must fill the rest of the file exactly, as the safetensors library also demands.
absl::Status CheckPlacement(const StoredTensors& header, int64_t data_offset, int64_t file_bytes) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const auto& [name, tensor] : header) {
    ranges.emplace_back(tensor.offset_bytes, tensor.offset_bytes + tensor.size_bytes);
  }
  std::ranges::sort(ranges);
  int64_t used_bytes = data_offset;
  for (const auto& [begin, end] : ranges) {
    if (begin < used_bytes) return Invalid("two tensors overlap at byte {}", begin);
    if (begin > used_bytes) return RefuseSpareBytes(used_bytes, begin);
    used_bytes = end;
  }
  if (used_bytes > file_bytes) {
    return Invalid("cut short at {} of {} bytes; download it again", file_bytes, used_bytes);
  }
  return used_bytes < file_bytes ? RefuseSpareBytes(used_bytes, file_bytes) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredTensors> ParseSafetensorsHeader(std::string_view file_start,
                                                     int64_t file_bytes) {
  ASSIGN_OR_RETURN(const int64_t data_offset, FindData(file_start, file_bytes));
  const absl::StatusOr<Json> json =
      ParseJsonObject(file_start.substr(kLengthBytes, data_offset - kLengthBytes));
  if (!json.ok()) return WithContext(json.status(), "header");

  StoredTensors header;
  for (const auto& [name, entry] : json->get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<StoredTensor> tensor = ParseTensor(entry, data_offset);
    if (!tensor.ok()) return WithContext(tensor.status(), "tensor " + Printable(name));
    header.emplace(name, *std::move(tensor));
  }
  RETURN_IF_ERROR(CheckPlacement(header, data_offset, file_bytes));
  return header;
}

absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(std::string start, file.ReadStart(kLengthBytes));
  if (const absl::StatusOr<int64_t> data = FindData(start, file.size_bytes()); data.ok()) {
    ASSIGN_OR_RETURN(start, file.ReadStart(*data));
  }
  absl::StatusOr<StoredTensors> header = ParseSafetensorsHeader(start, file.size_bytes());
  if (!header.ok()) return WithContext(header.status(), path.string());
  return header;
}

}  // namespace cistern
