// Any quantisation settings and tensors are either refused in one line, or give rows that can be
// cut and unpacked. The input is a config.json whose "tensors" describe the module "m".
#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/check.h"
#include "common/json_file.h"
#include "common/model/quantized/column_cut.h"
#include "common/model/quantized/packed_matcher.h"
#include "common/quant_row.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

constexpr int kFuzzedRows = 24;
constexpr int kFuzzedCols = 96;
constexpr int kDataWords = 4096;

// A quarter each of zeros, GPTQ's symmetric zero points, an order of three groups, and noise.
const std::filesystem::path& DataFile() {
  static const TempDir kDir;
  static const std::filesystem::path kPath = [] {
    std::vector<uint32_t> words(kDataWords);
    for (uint32_t i = 0; i < kDataWords / 4; ++i) {
      words[(kDataWords / 4) + i] = 0x77777777;
      words[(kDataWords / 2) + i] = i % 3;
      words[(3 * kDataWords / 4) + i] = i * 0x9E3779B9;
    }
    WriteFile(kDir.path() / "data",
              {reinterpret_cast<const char*>(words.data()), sizeof(uint32_t) * kDataWords});
    return kDir.path() / "data";
  }();
  return kPath;
}

Catalog CatalogFrom(const ConfigReader& tensors) {
  Catalog catalog = {.source = DataFile(), .files = {DataFile()}};
  for (const std::string& name : tensors.Fields()) {
    const ConfigReader entry = tensors.Object(name);
    const std::vector<int> shape = entry.Sizes("shape", 2, 256);
    StoredTensor& tensor = catalog.entries["m." + name].tensor;
    tensor = {.dtype_name = entry.Text("dtype"),
              .shape = {shape[0], shape[1]},
              .offset_bytes = entry.Size("at", 4 * kDataWords, 0),
              .size_bytes = int64_t{shape[0]} * shape[1] * entry.Size("bytes", 8)};
    if (tensor.dtype_name == "F16") tensor.format = StorageFormat::kF16;
    if (tensor.dtype_name == "BF16") tensor.format = StorageFormat::kBf16;
    if (tensor.dtype_name == "F32") tensor.format = StorageFormat::kF32;
  }
  return catalog;
}

absl::Status UnpackSomeRows(const QuantizedTensor& tensor) {
  constexpr int kFirstRow = 3;
  const QuantizedTensor::Traits& traits = tensor.traits();
  ASSIGN_OR_RETURN(const std::vector<InputFile> files, InputFile::OpenAll({&DataFile(), 1}));
  std::vector<std::byte> rows((kFuzzedRows - kFirstRow) *
                              UnpackedRowBytes(traits.format, traits.cols));
  RETURN_IF_ERROR(tensor.ReadRows(files, kFirstRow, rows));

  ColumnCut cut(traits, kQuantRun, kFuzzedCols - kQuantRun);
  if (traits.has_scattered_spans)
    CISTERN_CHECK(cut.Gather(tensor.ReadColumnSpans(files).value()).ok());
  std::vector<std::byte> stored(UnpackedRowBytes(cut.stored_format(), cut.stored_cols()));
  cut.Apply(rows, stored);
  std::vector<float> values(cut.stored_cols());
  Dequantize(stored, cut.stored_format(), values);
  return absl::OkStatus();
}

absl::Status LoadFuzzedModule(std::string_view text) {
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseJsonObject(text));
  absl::Status error;
  const ConfigReader config(json, &error);
  const Catalog catalog = CatalogFrom(config.Object("tensors"));
  ASSIGN_OR_RETURN(const QuantConfig quant,
                   ReadQuantConfig(DataFile().parent_path(), config, DType::kF16));
  RETURN_IF_ERROR(error);

  Weight weight = {
      .role = WeightRole::kDown,
      .rows = kFuzzedRows,
      .cols = kFuzzedCols,
      .parts = {{.name = "m.weight", .rows = kFuzzedRows, .tensor_rows = kFuzzedRows}}};
  WeightPart& part = weight.parts.front();
  RETURN_IF_ERROR(ExpectPacked(quant, kLlama, weight));
  TensorMatcher matcher(kLlama, catalog);
  PackedMatcher packed(quant, kLlama, catalog, matcher);
  ASSIGN_OR_RETURN(const bool is_packed, packed.Claim(weight, part));
  std::vector<std::string> notices;
  RETURN_IF_ERROR(packed.SkipExtras(notices));
  return is_packed ? UnpackSomeRows(*part.quantized) : absl::OkStatus();
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::Status status =
      cistern::LoadFuzzedModule({reinterpret_cast<const char*>(data), size});
  CISTERN_CHECK(status.ok() || absl::IsInvalidArgument(status));
  CISTERN_CHECK(cistern::MessageOf(status).find('\n') == std::string_view::npos);
  return 0;
}
