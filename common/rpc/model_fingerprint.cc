#include "common/rpc/model_fingerprint.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/gguf/gguf_model.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/input_file.h"
#include "common/model/part_reader.h"
#include "common/os/file.h"
#include "common/stable_hash.h"

namespace cistern {
namespace {

// Evenly spaced, from a tensor's first byte to its last.
constexpr int kNumSamples = 4;
constexpr int64_t kSampleBytes = 512;

// One row of a transposed tensor costs as much as all of them, so only the digest covers those.
absl::Status AddQuantizedRows(const WeightPart& part, int cols, std::span<const InputFile> files,
                              StableHash& hash) {
  if (IsTransposed(part)) return absl::OkStatus();
  std::vector<float> sample(RowBytesAsRead(part, cols) / sizeof(float));
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(sample));
  for (int i = 0; i < kNumSamples; ++i) {
    RETURN_IF_ERROR(ReadRows(files, part, (part.rows - 1) * i / (kNumSamples - 1), cols, bytes));
    hash.Add(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }
  return absl::OkStatus();
}

absl::Status AddPart(const WeightPart& part, int cols, std::span<const InputFile> files,
                     StableHash& hash) {
  hash.Add(fmt::format("{} {} {} {}", part.name, part.rows, cols, static_cast<int>(part.format)));
  if (part.quantized != nullptr) return AddQuantizedRows(part, cols, files, hash);
  const InputFile& file = files[part.file];
  const int64_t size_bytes = part.rows * BytesOf(part.format, cols);
  std::string sample(std::min(size_bytes, kSampleBytes), '\0');
  for (int i = 0; i < kNumSamples; ++i) {
    const int64_t offset_bytes = (size_bytes - std::ssize(sample)) * i / (kNumSamples - 1);
    RETURN_IF_ERROR(
        file.Read(part.offset_bytes + offset_bytes, std::as_writable_bytes(std::span(sample))));
    hash.Add(sample);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<uint64_t> FingerprintOf(const std::filesystem::path& dir, const ModelLayout& model) {
  StableHash hash;
  ASSIGN_OR_RETURN(const auto gguf, FindGguf(dir));
  ASSIGN_OR_RETURN(const std::string config,
                   gguf ? SettingsOfGguf(*gguf, model.spec) : ReadFile(dir / "config.json"));
  hash.Add(config);

  ASSIGN_OR_RETURN(const std::vector<InputFile> files, InputFile::OpenAll(model.files));
  for (const Weight& weight : model.weights) {
    for (const WeightPart& part : weight.parts) {
      RETURN_IF_ERROR(AddPart(part, weight.cols, files, hash));
    }
  }
  return hash.value();
}

}  // namespace cistern
