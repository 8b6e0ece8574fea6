// Only a tokenizer.json says how a byte-level tokenizer splits a text into words. Other files just
// name a style, and this has the steps of each.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace cistern::tokenizer {

struct ByteLevelStyle {
  // Null for an unknown name. The names are those of a GGUF file's tokenizer.ggml.pre.
  static const ByteLevelStyle* Find(std::string_view name);

  // All the names, for a message.
  static std::string ListNames();

  // A tokenizer.json without its tokens and merges.
  nlohmann::json ToJson(bool add_prefix_space = false) const;

  std::string_view names;  // With a space between them.

  // The steps, in the order that they run.
  bool nfc = false;
  std::array<std::string_view, 5> splits;  // Regexes, whose matches become pieces of their own.
  bool splits_each_digit = false;
  bool splits_as_gpt2 = false;

  bool ignore_merges = false;
  bool adds_bos = false;  // Unless the file says otherwise.
};

}  // namespace cistern::tokenizer
