// Parses the header of one GGUF file: where each value of its metadata is, and each tensor.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/gguf/tensor_types.h"
#include "common/model/input_file.h"
#include "common/status.h"
#include "common/units.h"

namespace cistern {

inline constexpr std::string_view kGgufMagic = "GGUF";

inline constexpr int64_t kMaxGgufHeaderBytes = 128 * kMiB;
inline constexpr int kMaxGgufKeys = 4096;
inline constexpr int kMaxGgufTensors = 16384;
inline constexpr int kMaxGgufNameBytes = 256;  // Of a key or a tensor.
inline constexpr int kMaxGgufArraySize = 1 << 22;

// In the order of their numbers in the file.
enum class GgufType : uint8_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kUint64,
  kInt64,
  kFloat64,
};

// A value is located and not held: a vocabulary takes megabytes, and a worker never reads it.
struct GgufValue {
  GgufType type = GgufType::kUint8;  // Of each element, so never kArray.
  bool is_array = false;
  int count = 1;
  int64_t offset_bytes = 0;  // Of the first element. Each string starts with its length.
  int64_t size_bytes = 0;
};

struct GgufTensor {
  const GgufTensorType* type = nullptr;
  std::vector<int64_t> shape;  // Rows before columns, which is the reverse of the file's order.
  int64_t offset_bytes = 0;    // From the start of the file.
  int64_t size_bytes = 0;
};

struct GgufHeader {
  std::map<std::string, GgufValue, std::less<>> values;
  std::map<std::string, GgufTensor, std::less<>> tensors;  // No two overlap.
  int64_t size_bytes = 0;                                  // Without the padding that follows it.
};

// `file` is the start, or all, of a file of `whole_bytes`. The error is OUT_OF_RANGE if, and only
// if, more of that file is needed. It does not name the file.
absl::StatusOr<GgufHeader> ParseGgufHeader(const InputFile& file, int64_t whole_bytes);

}  // namespace cistern
