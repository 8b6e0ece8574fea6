#pragma once

#include <absl/functional/function_ref.h>

#include <string_view>

#include "common/status.h"

namespace cistern::tokenizer {

// NFD, NFC, NFKD or NFKC.
struct NormalForm {
  bool compose = false;
  bool compatibility = false;
};

// Hands `emit` the characters of `text` in that form, and stops at its first error. Holds only one
// character and its marks at a time; more of those than a word may have is OUT_OF_RANGE.
absl::Status ToNormalForm(std::string_view text, NormalForm form,
                          absl::FunctionRef<absl::Status(char32_t)> emit);

}  // namespace cistern::tokenizer
