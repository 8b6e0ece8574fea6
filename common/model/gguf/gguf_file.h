// One open GGUF file, with its metadata and the list of its tensors.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/gguf/gguf_header.h"
#include "common/model/input_file.h"
#include "common/status.h"

namespace cistern {

// The most that one string may have, when it is read.
inline constexpr int64_t kMaxGgufTextBytes = kMiB;

// Values are read from the file when they are asked for. An error is one line that names the file
// and the key. Thread-safe.
class GgufFile {
 public:
  static constexpr int64_t kUnknownSize = std::numeric_limits<int64_t>::max();

  // Fails unless every tensor is there in full.
  static absl::StatusOr<GgufFile> Open(const std::filesystem::path& path);

  // For what may be only the start of a file of `whole_bytes`. If it ends inside the header, the
  // error is OUT_OF_RANGE, as no other is: try again with more.
  static absl::StatusOr<GgufFile> OpenStart(const std::filesystem::path& path,
                                            int64_t whole_bytes = kUnknownSize);

  const std::filesystem::path& path() const { return path_; }
  const InputFile& input() const { return input_; }
  const GgufHeader& header() const { return header_; }

  // Null if the file lacks the key.
  const GgufValue* Find(std::string_view key) const;
  bool Has(std::string_view key) const { return Find(key) != nullptr; }

  // A missing key gives the fallback, or without one an error. An integer may have any width, and
  // a number may also be an integer.
  absl::StatusOr<int64_t> Integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  absl::StatusOr<double> Number(std::string_view key, std::optional<double> fallback = {}) const;
  absl::StatusOr<bool> Flag(std::string_view key, std::optional<bool> fallback = {}) const;
  absl::StatusOr<std::string> Text(std::string_view key,
                                   std::optional<std::string_view> fallback = {}) const;

  // Arrays, which must be there. Flags count as the integers 0 and 1.
  absl::StatusOr<std::vector<int64_t>> Integers(std::string_view key) const;
  absl::StatusOr<std::vector<float>> Numbers(std::string_view key) const;

  // Gives each string of an array in turn, which may not be valid UTF-8 and lasts only for the
  // call. An error from `take` ends the walk, and is returned as it is.
  absl::Status ForEachText(std::string_view key,
                           absl::FunctionRef<absl::Status(std::string_view)> take) const;

 private:
  enum class Kind : uint8_t { kInteger, kNumber, kFlag, kText };

  GgufFile(std::filesystem::path path, InputFile input, GgufHeader header)
      : path_(std::move(path)), input_(std::move(input)), header_(std::move(header)) {}

  static absl::StatusOr<GgufFile> Parse(const std::filesystem::path& path,
                                        std::optional<int64_t> whole_bytes);
  absl::StatusOr<GgufValue> Locate(std::string_view key, Kind kind, bool is_array) const;
  template <typename T>
  absl::StatusOr<std::vector<T>> ReadNumbers(std::string_view key, Kind kind, bool is_array) const;
  absl::Status ReadTexts(std::string_view key, bool is_array,
                         absl::FunctionRef<absl::Status(std::string_view)> take) const;

  std::filesystem::path path_;
  InputFile input_;
  GgufHeader header_;
};

}  // namespace cistern
