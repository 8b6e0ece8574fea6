#include "common/model/gguf/gguf_header.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/model/formats/stored_tensor.h"
#include "common/model/gguf/field_reader.h"

namespace cistern {
namespace {

constexpr uint32_t kMaxGgufDimensions = 4;
constexpr uint64_t kMaxGgufTensorBytes = uint64_t{1} << 44;
constexpr uint32_t kMaxGgufAlignment = kMiB;

// Of one element. A string has at least its length.
int LeastBytesOf(GgufType type) {
  switch (type) {
    case GgufType::kUint8:
    case GgufType::kInt8:
    case GgufType::kBool:
      return 1;
    case GgufType::kUint16:
    case GgufType::kInt16:
      return 2;
    case GgufType::kUint32:
    case GgufType::kInt32:
    case GgufType::kFloat32:
      return 4;
    case GgufType::kString:
    case GgufType::kArray:
    case GgufType::kUint64:
    case GgufType::kInt64:
    case GgufType::kFloat64:
      return 8;
  }
  std::abort();
}

absl::Status CheckGgufVersion(uint32_t version) {
  if (version == 2 || version == 3) return absl::OkStatus();
  if (version != 0 && (version & 0xFFFFU) == 0) {
    return Invalid("a big-endian GGUF file, which is not supported; use the little-endian one");
  }
  return Invalid("GGUF version {} is not supported (supported: 2, 3)", version);
}

absl::StatusOr<int64_t> SizeOfGgufTensor(const GgufTensorType& type,
                                         std::span<const uint64_t> extents) {
  const uint64_t cols = extents.empty() ? 1 : extents.front();
  if (cols % type.block_cols != 0) {
    return Invalid("its rows of {} are not whole {} blocks of {}", cols, type.name,
                   type.block_cols);
  }
  uint64_t bytes = type.block_bytes;
  for (size_t i = 0; i < extents.size(); ++i) {
    const uint64_t count = i == 0 ? cols / type.block_cols : extents[i];
    if (count > kMaxGgufTensorBytes / std::max<uint64_t>(bytes, 1)) {
      return Invalid("its size is over the limit of {} bytes", kMaxGgufTensorBytes);
    }
    bytes *= count;
  }
  return static_cast<int64_t>(bytes);
}

// Its methods may return nonsense once the reader has failed, so the reader's status comes first.
class GgufHeaderParser {
 public:
  explicit GgufHeaderParser(GgufFieldReader& reader) : reader_(reader) {}

  absl::StatusOr<GgufHeader> Parse() && {
    if (reader_.Bytes(kGgufMagic.size()) != kGgufMagic) {
      return Invalid("not a GGUF file, as it does not start with \"GGUF\"");
    }
    RETURN_IF_ERROR(CheckGgufVersion(reader_.Take<uint32_t>()));
    const auto num_tensors = reader_.Take<uint64_t>();
    const auto num_keys = reader_.Take<uint64_t>();
    if (num_tensors > kMaxGgufTensors) {
      return Invalid("its {} tensors are over the limit of {}", num_tensors, kMaxGgufTensors);
    }
    if (num_keys > kMaxGgufKeys) {
      return Invalid("its {} keys are over the limit of {}", num_keys, kMaxGgufKeys);
    }
    for (uint64_t i = 0; i < num_keys; ++i) {
      RETURN_IF_ERROR(AddEntry("key", &GgufHeaderParser::TakeValue, header_.values));
    }
    for (uint64_t i = 0; i < num_tensors; ++i) {
      RETURN_IF_ERROR(AddEntry("tensor", &GgufHeaderParser::TakeTensor, header_.tensors));
    }
    header_.size_bytes = reader_.position();
    return std::move(header_);
  }

 private:
  template <typename Entry>
  absl::Status AddEntry(std::string_view noun, absl::StatusOr<Entry> (GgufHeaderParser::*take)(),
                        std::map<std::string, Entry, std::less<>>& entries) {
    const auto size = reader_.Take<uint64_t>();
    if (size == 0 || size > kMaxGgufNameBytes) {
      return Invalid("the name of {} {} has {} bytes, but must have 1 to {}", noun,
                     entries.size() + 1, size, kMaxGgufNameBytes);
    }
    const std::string name(reader_.Bytes(size));
    absl::StatusOr<Entry> entry = (this->*take)();
    if (!entry.ok())
      return WithContext(entry.status(), fmt::format("{} {}", noun, Printable(name)));
    if (entries.emplace(name, *std::move(entry)).second) return absl::OkStatus();
    return Invalid("{} {} is listed twice", noun, Printable(name));
  }

  absl::StatusOr<GgufValue> TakeValue() {
    constexpr auto kArrayId = static_cast<uint32_t>(GgufType::kArray);
    auto id = reader_.Take<uint32_t>();
    const bool is_array = id == kArrayId;
    if (is_array) id = reader_.Take<uint32_t>();
    if (id == kArrayId) return Invalid("arrays of arrays are not supported");
    if (id > static_cast<uint32_t>(GgufType::kFloat64)) return Invalid("unknown type {}", id);
    const uint64_t count = is_array ? reader_.Take<uint64_t>() : 1;
    if (count > kMaxGgufArraySize) {
      return Invalid("its {} elements are over the limit of {}", count, kMaxGgufArraySize);
    }
    GgufValue value = {.type = static_cast<GgufType>(id),
                       .is_array = is_array,
                       .count = static_cast<int>(count),
                       .offset_bytes = reader_.position()};
    if (value.type == GgufType::kString) {
      for (uint64_t i = 0; i < count && reader_.status().ok(); ++i) {
        reader_.Skip(reader_.Take<uint64_t>());
      }
    } else {
      reader_.Skip(count * LeastBytesOf(value.type));
    }
    value.size_bytes = reader_.position() - value.offset_bytes;
    return value;
  }

  // Its offset is still counted from the start of the data.
  absl::StatusOr<GgufTensor> TakeTensor() {
    const auto num_dimensions = reader_.Take<uint32_t>();
    if (num_dimensions > kMaxGgufDimensions) {
      return Invalid("its {} dimensions are over the limit of {}", num_dimensions,
                     kMaxGgufDimensions);
    }
    std::vector<uint64_t> extents(num_dimensions);
    for (uint64_t& extent : extents) extent = reader_.Take<uint64_t>();
    const auto id = reader_.Take<uint32_t>();
    const auto offset = reader_.Take<uint64_t>();
    const auto* type = std::ranges::find(kGgufTensorTypes, id, &GgufTensorType::id);
    if (type == kGgufTensorTypes.end()) return Invalid("unknown type {}", id);
    ASSIGN_OR_RETURN(const int64_t size_bytes, SizeOfGgufTensor(*type, extents));
    if (offset > kMaxGgufTensorBytes) {
      return Invalid("its offset is over the limit of {} bytes", kMaxGgufTensorBytes);
    }
    return GgufTensor{.type = type,
                      .shape = {extents.rbegin(), extents.rend()},
                      .offset_bytes = static_cast<int64_t>(offset),
                      .size_bytes = size_bytes};
  }

  GgufFieldReader& reader_;
  GgufHeader header_;
};

absl::StatusOr<int64_t> ReadGgufAlignment(const InputFile& file, const GgufHeader& header) {
  uint32_t alignment = 32;
  const auto found = header.values.find("general.alignment");
  if (found == header.values.end()) return alignment;
  const GgufValue& value = found->second;
  if (value.is_array || value.type != GgufType::kUint32) {
    return Invalid("general.alignment is not an unsigned 32-bit integer");
  }
  RETURN_IF_ERROR(file.Read(value.offset_bytes, std::as_writable_bytes(std::span(&alignment, 1))));
  if (std::has_single_bit(alignment) && alignment <= kMaxGgufAlignment) return alignment;
  return Invalid("general.alignment is {}, but must be a power of two up to {}", alignment,
                 kMaxGgufAlignment);
}

// Makes the tensors' offsets count from the start of the file, and checks them.
absl::Status PlaceGgufTensors(int64_t alignment, int64_t whole_bytes, GgufHeader& header) {
  std::vector<decltype(header.tensors)::pointer> tensors;
  for (auto& entry : header.tensors) {
    if (entry.second.offset_bytes % alignment != 0) {
      return Invalid("tensor {} does not start at a multiple of the alignment, which is {}",
                     Printable(entry.first), alignment);
    }
    entry.second.offset_bytes += RoundUp(header.size_bytes, alignment);
    tensors.push_back(&entry);
  }
  std::ranges::sort(tensors, {}, [](const auto* entry) {
    return std::pair(entry->second.offset_bytes, entry->second.size_bytes);
  });
  int64_t used_bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const GgufTensor& tensor = tensors[i]->second;
    if (tensor.offset_bytes < used_bytes) {
      return Invalid("tensors {} and {} overlap", Printable(tensors[i - 1]->first),
                     Printable(tensors[i]->first));
    }
    used_bytes = tensor.offset_bytes + tensor.size_bytes;
  }
  if (used_bytes <= whole_bytes) return absl::OkStatus();
  return Invalid("cut short at {} of {} bytes; download it again", whole_bytes, used_bytes);
}

// For a header that has a field which ends at `needed_bytes`, beyond what could be read.
absl::Status ExplainGgufOverrun(int64_t needed_bytes, int64_t present_bytes, int64_t whole_bytes) {
  if (needed_bytes > kMaxGgufHeaderBytes) {
    return Invalid("its header is damaged, or over the limit of {} bytes", kMaxGgufHeaderBytes);
  }
  if (needed_bytes > whole_bytes) {
    return Invalid("cut short at {} bytes, in its header; download it again", whole_bytes);
  }
  return absl::OutOfRangeError(fmt::format("cut short at {} bytes, in its header", present_bytes));
}

}  // namespace

absl::StatusOr<GgufHeader> ParseGgufHeader(const InputFile& file, int64_t whole_bytes) {
  ASSIGN_OR_RETURN(const std::string start, file.ReadStart(sizeof(uint64_t)));
  RETURN_IF_ERROR(RefuseLfsPointer(start));
  GgufFieldReader reader(file, 0, std::min({file.size_bytes(), whole_bytes, kMaxGgufHeaderBytes}));
  absl::StatusOr<GgufHeader> header = GgufHeaderParser(reader).Parse();
  if (absl::IsOutOfRange(reader.status())) {
    return ExplainGgufOverrun(reader.position(), file.size_bytes(), whole_bytes);
  }
  RETURN_IF_ERROR(reader.status());
  RETURN_IF_ERROR(header.status());
  ASSIGN_OR_RETURN(const int64_t alignment, ReadGgufAlignment(file, *header));
  RETURN_IF_ERROR(PlaceGgufTensors(alignment, whole_bytes, *header));
  return header;
}

}  // namespace cistern
