// Any file is either refused with a reason, or gives a tokenizer that can be used.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/check.h"
#include "scheduler/text/tokenizer.h"
#include "scheduler/text/utf8.h"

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

void Fuzz(std::string_view file) {
  Check(Tokenizer::FromJson(file));

  // As a tokenizer.model, after a line with its settings.
  const std::string_view settings = file.substr(0, file.find('\n'));
  file.remove_prefix(std::min(file.size(), settings.size() + 1));
  Check(Tokenizer::FromSentencePiece(file, settings));
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
