#include "grammar/match/matcher.h"

#include <compiled_grammar_impl.h>
#include <earley_parser.h>

#include <algorithm>

#include "common/byte_reader.h"
#include "common/token_mask.h"
#include "grammar/match/fiber.h"

namespace cistern {
namespace {

// It is in no UTF-8, and cmake/xgrammar.cmake has XGrammar match it nowhere. So a token that is
// given this text is allowed only where a grammar names tokens by id.
constexpr std::string_view kNotText = "\xFF";

// XGrammar never allows a token whose text is empty.
std::vector<std::string> TextsOf(const grammar_protocol::Vocabulary& vocabulary) {
  std::vector<std::string> texts;
  texts.reserve(vocabulary.sizes.size());
  ByteReader reader(vocabulary.bytes);
  for (const int32_t size : vocabulary.sizes) {
    const std::string_view text =
        size == grammar_protocol::Vocabulary::kSpecial ? kNotText : reader.Bytes(size);
    texts.emplace_back(text.find(kNotText) == std::string_view::npos ? text : kNotText);
  }
  return texts;
}

}  // namespace

xgrammar::GrammarCompiler MakeBinder(const grammar_protocol::Vocabulary& vocabulary) {
  xgrammar::checkpoint = Fiber::Checkpoint;
  // It is told of no stop tokens, as each request has its own.
  const xgrammar::TokenizerInfo tokens(TextsOf(vocabulary), xgrammar::VocabType::RAW, std::nullopt,
                                       /*stop_token_ids=*/std::vector<int32_t>());
  return {tokens, /*max_threads=*/1, /*cache_enabled=*/false, /*max_memory_bytes=*/-1,
          /*enable_dynamic_compilation=*/true};
}

void ForgetStates(xgrammar::CompiledGrammar& grammar) {
  grammar->adaptive_token_mask_cache.clear();
}

absl::StatusOr<std::vector<uint32_t>> Matcher::NextMask(const xgrammar::CompiledGrammar& grammar) {
  xgrammar::GrammarMatcher& parser = parser_ ? *parser_ : parser_.emplace(grammar);
  for (; num_accepted_ < tokens_.size(); ++num_accepted_) {
    // A choice may run on past a stop token, which is no part of its text.
    const TokenId token = tokens_[num_accepted_];
    const bool is_stop = std::ranges::count(stop_tokens_, token) > 0;
    if (!(is_stop ? parser.IsCompleted() : parser.AcceptToken(token))) {
      return absl::InternalError(fmt::format("the grammar does not allow token {} here", token));
    }
  }

  const int vocab_size = grammar.GetTokenizerInfo().GetVocabSize();
  int64_t num_words = MaskWordsFor(vocab_size);
  std::vector<uint32_t> mask(num_words);
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &num_words};
  parser.FillNextTokenBitmask(&tensor);
  mask.back() &= ~0U >> (num_words * 32 - vocab_size);
  for (const TokenId token : stop_tokens_) {
    if (token < 0 || token >= vocab_size) continue;
    const uint32_t bit = 1U << (token % 32);
    mask[token / 32] = (mask[token / 32] & ~bit) | (parser.IsCompleted() ? bit : 0);
  }

  if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) {
    return Invalid("cannot be satisfied: it allows none of the model's tokens to come next");
  }
  return mask;
}

void Matcher::Rewind() {
  parser_.reset();
  num_accepted_ = 0;
}

}  // namespace cistern
