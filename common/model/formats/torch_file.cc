#include "common/model/formats/torch_file.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "common/model/formats/pickle.h"
#include "common/model/formats/zip_archive.h"
#include "common/model/input_file.h"
#include "common/units.h"

namespace cistern {
namespace {

using Kind = PickleValue::Kind;
using Values = std::span<const PickleValue* const>;

constexpr int64_t kMaxPickleBytes = kMiB;  // About 6,000 tensors.

// A pickle can use a value many times over, so what is copied from it must be small.
constexpr size_t kMaxTensors = 1 << 13;
constexpr size_t kMaxNameBytes = 512;
constexpr size_t kMaxDimensions = 16;

bool IsName(const PickleValue* value) {
  return value->kind == Kind::kString && value->text.size() <= kMaxNameBytes;
}

bool IsSize(const PickleValue* value) {
  return value->kind == Kind::kInteger && value->number >= 0;
}

bool IsSizeList(const PickleValue* value) {
  return value->kind == Kind::kSequence && value->items.size() <= kMaxDimensions &&
         std::ranges::all_of(value->items, IsSize);
}

bool IsCallOf(const PickleValue& value, std::string_view function) {
  return value.kind == Kind::kCall && value.items[0]->IsGlobal("torch._utils", function);
}

std::string NameOf(const PickleValue& global) {
  return fmt::format("{:.100}.{:.100}", global.items[0]->text, global.items[1]->text);
}

absl::Status NotATensorRecord() { return Invalid("is not a well-formed tensor record"); }

// What the arguments of torch's _rebuild_tensor functions say. Numbers count elements.
struct TensorRecord {
  std::string storage_key;
  std::string type;  // Such as "torch.HalfStorage".
  int64_t offset = 0;
  Values shape;
  Values strides;
};

// The id is ("storage", type, key, device, size).
absl::Status ReadStorageId(const PickleValue& storage, TensorRecord& record) {
  if (storage.kind != Kind::kPersistent) return NotATensorRecord();
  const Values id = storage.items[0]->items;
  if (id.size() != 5 || id[0]->text != "storage" || id[1]->kind != Kind::kGlobal ||
      !IsName(id[2])) {
    return NotATensorRecord();
  }
  record.type = NameOf(*id[1]);
  record.storage_key = id[2]->text;
  return absl::OkStatus();
}

// The arguments are (storage, offset, shape, strides, requires_grad, hooks), then the type in
// version 3, which is for the types that have no class of storage, and then perhaps flags.
absl::StatusOr<TensorRecord> ReadRecord(const PickleValue* value) {
  if (IsCallOf(*value, "_rebuild_parameter") && !value->items[1]->items.empty()) {
    value = value->items[1]->items[0];
  }
  if (value->kind != Kind::kCall) return Invalid("is not a tensor");
  const bool has_type = IsCallOf(*value, "_rebuild_tensor_v3");
  if (!has_type && !IsCallOf(*value, "_rebuild_tensor_v2")) {
    return Invalid("is made by calling {}, so it is not a plain tensor",
                   Printable(NameOf(*value->items[0])));
  }
  const Values arguments = value->items[1]->items;
  const size_t num_fixed = has_type ? 7 : 6;
  if (arguments.size() < num_fixed || !IsSize(arguments[1]) || !IsSizeList(arguments[2]) ||
      !IsSizeList(arguments[3]) || arguments[2]->items.size() != arguments[3]->items.size() ||
      (has_type && arguments[6]->kind != Kind::kGlobal)) {
    return NotATensorRecord();
  }
  if (arguments.size() > num_fixed && !arguments[num_fixed]->items.empty()) {
    return Invalid("is a negated or conjugated view, which is not supported");
  }
  TensorRecord record{
      .offset = arguments[1]->number, .shape = arguments[2]->items, .strides = arguments[3]->items};
  RETURN_IF_ERROR(ReadStorageId(*arguments[0], record));
  if (has_type) record.type = NameOf(*arguments[6]);
  return record;
}

std::optional<StorageFormat> FormatNamed(std::string_view type) {
  if (type == "torch.BFloat16Storage") return StorageFormat::kBf16;
  if (type == "torch.HalfStorage") return StorageFormat::kF16;
  if (type == "torch.FloatStorage") return StorageFormat::kF32;
  return std::nullopt;
}

// How many elements the tensor has, if they lie in row-major order within `storage_size`.
absl::StatusOr<int64_t> CountElements(const TensorRecord& record, int64_t storage_size) {
  const auto outside = [] { return Invalid("reaches outside its storage"); };
  if (record.offset > storage_size) return outside();
  if (std::ranges::count(record.shape, 0, &PickleValue::number) > 0) return 0;
  int64_t count = 1;
  for (size_t dimension = record.shape.size(); dimension-- > 0;) {
    const int64_t extent = record.shape[dimension]->number;
    if (extent > 1 && record.strides[dimension]->number != count) {
      return Invalid("is not contiguous; save it again after calling contiguous() on it");
    }
    if (__builtin_mul_overflow(count, extent, &count)) return outside();
  }
  if (count > storage_size - record.offset) return outside();
  return count;
}

absl::StatusOr<StoredTensor> Locate(const PickleValue* value, const ZipArchive& archive) {
  ASSIGN_OR_RETURN(const TensorRecord record, ReadRecord(value));
  ASSIGN_OR_RETURN(const ZipArchive::Extent storage,
                   archive.Find(archive.folder() + "data/" + record.storage_key));
  StoredTensor tensor{.dtype_name = record.type,
                      .format = FormatNamed(record.type),
                      .offset_bytes = storage.offset_bytes};
  for (const PickleValue* extent : record.shape) tensor.shape.push_back(extent->number);
  if (!tensor.format) return tensor;  // It can only be skipped or refused.

  const int64_t element_bytes = BytesOf(*tensor.format, 1);
  ASSIGN_OR_RETURN(const int64_t count, CountElements(record, storage.size_bytes / element_bytes));
  tensor.offset_bytes += record.offset * element_bytes;
  tensor.size_bytes = count * element_bytes;
  return tensor;
}

absl::Status CheckIsZip(const InputFile& file) {
  ASSIGN_OR_RETURN(const std::string start, file.ReadStart(16));
  if (start.starts_with("PK\3\4")) return absl::OkStatus();
  RETURN_IF_ERROR(RefuseLfsPointer(start));
  if (start.size() < 4) return Invalid("cut short at {} bytes; download it again", start.size());
  if (start.starts_with('\x80')) {
    return Invalid(
        "in the format of PyTorch before 1.6, which is not supported; load it and save it again");
  }
  return Invalid("not a file that torch.save wrote");
}

// Files from before the byte order was recorded are little-endian.
absl::Status CheckByteOrder(const ZipArchive& archive) {
  const absl::StatusOr<std::string> order = archive.Read(archive.folder() + "byteorder", 16);
  if (absl::IsNotFound(order.status())) return absl::OkStatus();
  RETURN_IF_ERROR(order.status());
  return *order == "little" ? absl::OkStatus() : Invalid("its numbers are not little-endian");
}

absl::StatusOr<StoredTensors> ListStateDict(const InputFile& file) {
  RETURN_IF_ERROR(CheckIsZip(file));
  ASSIGN_OR_RETURN(const ZipArchive archive, ZipArchive::Open(file));
  RETURN_IF_ERROR(CheckByteOrder(archive));
  ASSIGN_OR_RETURN(const std::string bytes,
                   archive.Read(archive.folder() + "data.pkl", kMaxPickleBytes));
  ASSIGN_OR_RETURN(const Pickle pickle, Pickle::Parse(bytes));
  if (pickle.root().kind != Kind::kDict) return Invalid("does not hold a state dict");

  StoredTensors tensors;
  const Values items = pickle.root().items;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (!IsName(items[i])) return Invalid("has a key that is not a tensor's name");
    const std::string name(items[i]->text);
    absl::StatusOr<StoredTensor> tensor = Locate(items[i + 1], archive);
    if (!tensor.ok()) return WithContext(tensor.status(), Printable(name));
    tensors[name] = *std::move(tensor);
    if (tensors.size() > kMaxTensors) return Invalid("has more than {} tensors", kMaxTensors);
  }
  return tensors;
}

}  // namespace

absl::StatusOr<StoredTensors> ReadTorchFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  absl::StatusOr<StoredTensors> tensors = ListStateDict(file);
  if (!tensors.ok()) return WithContext(tensors.status(), path.string());
  return tensors;
}

}  // namespace cistern
