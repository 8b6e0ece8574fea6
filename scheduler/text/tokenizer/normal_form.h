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

// Calls `emit` with each character of `text` in that form, and stops at its first error. Holds only
// one character and its combining marks at a time. A run of marks too long for a word is
// OUT_OF_RANGE.
absl::Status ToNormalForm(std::string_view text, NormalForm form,
                          absl::FunctionRef<absl::Status(char32_t)> emit);

}  // namespace cistern::tokenizer
