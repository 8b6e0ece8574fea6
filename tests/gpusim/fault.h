// The two ways in which a simulated call fails. Both are thrown, since they start deep inside the
// interpreter, and both are caught where the call entered the library.

#pragma once

#include <driver_types.h>

#include <charconv>
#include <concepts>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

namespace cistern::gpusim {

// A bug in the program, or something that the simulator lacks. It is reported, and becomes a sticky
// CUDA error.
struct Fault : std::exception {
  Fault(cudaError_t error, std::string text) : code(error), message(std::move(text)) {}

  cudaError_t code;
  std::string message;
};

// An error that a correct program can recover from, such as running out of memory.
struct Refusal : std::exception {
  explicit Refusal(cudaError_t error) : code(error) {}

  cudaError_t code;
};

inline void Append(std::string& text, std::string_view part) { text += part; }
void Append(std::string& text, std::integral auto part) { text += std::to_string(part); }

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::string text;
  (Append(text, parts), ...);
  return text;
}

inline std::string Hex(uint64_t value) {
  char digits[16];
  return "0x" + std::string(digits, std::to_chars(digits, digits + 16, value, 16).ptr);
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(cudaError_t code, const Parts&... parts) {
  throw Fault(code, Cat(parts...));
}

template <typename... Parts>
[[noreturn]] void Unsupported(const Parts&... parts) {
  throw Fault(cudaErrorNotSupported, Cat("the simulator does not support ", parts...));
}

}  // namespace cistern::gpusim
