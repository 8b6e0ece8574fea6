#include "common/model/gguf/gguf_file.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "common/model/formats/stored_tensor.h"
#include "common/model/gguf/field_reader.h"

namespace cistern {
namespace {

// The largest unsigned values, which stand for "none", become the largest signed one.
template <typename T>
T TakeGgufNumber(GgufFieldReader& reader, GgufType type) {
  switch (type) {
    case GgufType::kUint8:
    case GgufType::kBool:
      return static_cast<T>(reader.Take<uint8_t>());
    case GgufType::kInt8:
      return static_cast<T>(reader.Take<int8_t>());
    case GgufType::kUint16:
      return static_cast<T>(reader.Take<uint16_t>());
    case GgufType::kInt16:
      return static_cast<T>(reader.Take<int16_t>());
    case GgufType::kUint32:
      return static_cast<T>(reader.Take<uint32_t>());
    case GgufType::kInt32:
      return static_cast<T>(reader.Take<int32_t>());
    case GgufType::kUint64:
      return static_cast<T>(std::min<uint64_t>(reader.Take<uint64_t>(), INT64_MAX));
    case GgufType::kInt64:
      return static_cast<T>(reader.Take<int64_t>());
    case GgufType::kFloat32:
      return static_cast<T>(reader.Take<float>());
    case GgufType::kFloat64:
      return static_cast<T>(reader.Take<double>());
    case GgufType::kString:
    case GgufType::kArray:
      break;
  }
  std::abort();
}

}  // namespace

absl::StatusOr<GgufFile> GgufFile::Open(const std::filesystem::path& path) {
  return Parse(path, std::nullopt);
}

absl::StatusOr<GgufFile> GgufFile::OpenStart(const std::filesystem::path& path,
                                             int64_t whole_bytes) {
  return Parse(path, whole_bytes);
}

absl::StatusOr<GgufFile> GgufFile::Parse(const std::filesystem::path& path,
                                         std::optional<int64_t> whole_bytes) {
  ASSIGN_OR_RETURN(InputFile input, InputFile::Open(path));
  absl::StatusOr<GgufHeader> header =
      ParseGgufHeader(input, whole_bytes.value_or(input.size_bytes()));
  if (!header.ok()) return WithContext(header.status(), path.string());
  return GgufFile(path, std::move(input), *std::move(header));
}

const GgufValue* GgufFile::Find(std::string_view key) const {
  const auto found = header_.values.find(key);
  return found == header_.values.end() ? nullptr : &found->second;
}

absl::StatusOr<GgufValue> GgufFile::Locate(std::string_view key, Kind kind, bool is_array) const {
  const std::string name = Printable(std::string(key));
  const GgufValue* value = Find(key);
  if (value == nullptr) return Invalid("{}: {} is missing", path_.string(), name);
  Kind stored = Kind::kInteger;
  if (value->type == GgufType::kFloat32 || value->type == GgufType::kFloat64) {
    stored = Kind::kNumber;
  }
  if (value->type == GgufType::kBool) stored = Kind::kFlag;
  if (value->type == GgufType::kString) stored = Kind::kText;
  const bool converts = (stored == Kind::kInteger && kind == Kind::kNumber) ||
                        (stored == Kind::kFlag && kind == Kind::kInteger && is_array);
  if (value->is_array == is_array && (stored == kind || converts || value->count == 0)) {
    return *value;
  }
  const auto describe = [](Kind of, bool many) {
    constexpr std::array kNouns = {"integer", "number", "flag", "string"};
    const char* noun = kNouns[static_cast<size_t>(of)];
    return many ? fmt::format("an array of {}s", noun) : fmt::format("one {}", noun);
  };
  return Invalid("{}: {} must be {}, but is {}", path_.string(), name, describe(kind, is_array),
                 describe(stored, value->is_array));
}

template <typename T>
absl::StatusOr<std::vector<T>> GgufFile::ReadNumbers(std::string_view key, Kind kind,
                                                     bool is_array) const {
  ASSIGN_OR_RETURN(const GgufValue value, Locate(key, kind, is_array));
  GgufFieldReader reader(input_, value.offset_bytes, value.offset_bytes + value.size_bytes);
  std::vector<T> numbers(value.count);
  for (T& number : numbers) number = TakeGgufNumber<T>(reader, value.type);
  RETURN_IF_ERROR(reader.status());
  return numbers;
}

absl::Status GgufFile::ReadTexts(std::string_view key, bool is_array,
                                 absl::FunctionRef<absl::Status(std::string_view)> take) const {
  ASSIGN_OR_RETURN(const GgufValue value, Locate(key, Kind::kText, is_array));
  GgufFieldReader reader(input_, value.offset_bytes, value.offset_bytes + value.size_bytes);
  for (int i = 0; i < value.count; ++i) {
    const auto size = reader.Take<uint64_t>();
    if (size > kMaxGgufTextBytes) {
      return Invalid("{}: {} has a string of {} bytes, which is over the limit of {}",
                     path_.string(), Printable(std::string(key)), size, kMaxGgufTextBytes);
    }
    const std::string_view text = reader.Bytes(size);
    if (absl::IsOutOfRange(reader.status())) {
      return Invalid("{}: changed while it was being read", path_.string());
    }
    RETURN_IF_ERROR(reader.status());
    RETURN_IF_ERROR(take(text));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> GgufFile::Integer(std::string_view key,
                                          std::optional<int64_t> fallback) const {
  if (fallback && !Has(key)) return *fallback;
  ASSIGN_OR_RETURN(const auto one, ReadNumbers<int64_t>(key, Kind::kInteger, false));
  return one.front();
}

absl::StatusOr<double> GgufFile::Number(std::string_view key,
                                        std::optional<double> fallback) const {
  if (fallback && !Has(key)) return *fallback;
  ASSIGN_OR_RETURN(const auto one, ReadNumbers<double>(key, Kind::kNumber, false));
  return one.front();
}

absl::StatusOr<bool> GgufFile::Flag(std::string_view key, std::optional<bool> fallback) const {
  if (fallback && !Has(key)) return *fallback;
  ASSIGN_OR_RETURN(const auto one, ReadNumbers<int64_t>(key, Kind::kFlag, false));
  return one.front() != 0;
}

absl::StatusOr<std::string> GgufFile::Text(std::string_view key,
                                           std::optional<std::string_view> fallback) const {
  if (fallback && !Has(key)) return std::string(*fallback);
  std::string one;
  RETURN_IF_ERROR(ReadTexts(key, false, [&one](std::string_view text) {
    one = text;
    return absl::OkStatus();
  }));
  return one;
}

absl::StatusOr<std::vector<int64_t>> GgufFile::Integers(std::string_view key) const {
  return ReadNumbers<int64_t>(key, Kind::kInteger, true);
}

absl::StatusOr<std::vector<float>> GgufFile::Numbers(std::string_view key) const {
  return ReadNumbers<float>(key, Kind::kNumber, true);
}

absl::Status GgufFile::ForEachText(std::string_view key,
                                   absl::FunctionRef<absl::Status(std::string_view)> take) const {
  return ReadTexts(key, true, take);
}

}  // namespace cistern
