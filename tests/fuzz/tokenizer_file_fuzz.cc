// Any file is either refused with a reason, or gives a tokenizer that can be used.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/text/tokenizer/tokenizer.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

// Short, because a file's pattern may take exponential time.
constexpr std::string_view kText = "<s> ab\n Ae\u0301 12, 中😀<t> ";

void Check(const absl::StatusOr<std::unique_ptr<Tokenizer>>& loaded) {
  if (!loaded.ok()) {
    CISTERN_CHECK(absl::IsInvalidArgument(loaded.status()));
    CISTERN_CHECK(!loaded.status().message().empty());
    return;
  }
  const Tokenizer& tokenizer = **loaded;
  const std::vector<ByteRange> markers = tokenizer.FindSpecialTokens(kText);
  for (const EncodeOptions& options : {EncodeOptions{}, EncodeOptions{.literal = markers}}) {
    const auto tokens = tokenizer.Encode(kText, options);
    if (!tokens.ok()) {
      CISTERN_CHECK(absl::IsOutOfRange(tokens.status()));
      continue;
    }
    for (const TokenId token : *tokens) {
      CISTERN_CHECK(token >= 0 && token < tokenizer.vocab_size());
      CISTERN_CHECK(std::ssize(tokenizer.TokenBytes(token)) <= tokenizer.max_token_bytes());
    }
    CISTERN_CHECK(IsValidUtf8(tokenizer.Decode(*tokens, /*skip_special_tokens=*/false)));
  }
}

std::string_view PopLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

// As a folder: a line for each JSON file, and then merges.txt.
void CheckFolder(std::string_view text) {
  static const TempDir dir;
  WriteFile(dir.path() / "config.json", R"({"model_type": "qwen2"})");
  for (const char* name :
       {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"}) {
    WriteFile(dir.path() / name, PopLine(text));
  }
  WriteFile(dir.path() / "merges.txt", text);
  Check(Tokenizer::LoadFolder(dir.path()));
}

void CheckGguf(std::string_view bytes) {
  static const TempDir dir;
  WriteFile(dir.path() / "model.gguf", bytes);
  const auto loaded = Tokenizer::LoadFolder(dir.path() / "model.gguf");
  const bool is_cut_short = absl::IsOutOfRange(loaded.status());
  if (!is_cut_short) Check(loaded);
}

void Fuzz(std::string_view file) {
  if (file.starts_with("GGUF")) {
    CheckGguf(file);
    return;
  }
  Check(Tokenizer::FromJson(file));
  CheckFolder(file);

  // As a tokenizer.model, after a line with its settings.
  const std::string_view settings = PopLine(file);
  Check(Tokenizer::FromSentencePiece(file, settings));
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
