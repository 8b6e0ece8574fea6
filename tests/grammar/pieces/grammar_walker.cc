// Shows what the grammar of a piece allows, through XGrammar's masks, for tests to judge.
//
// Each line of input is {"kind", "style", "strict", "text", "seed", "walks", "offers"}. The line of
// output is {"error"}, or else {"walked": the random walks that finished, "accepted": a boolean
// for each offered text, "stuck": the number of walks that met an empty mask}.
#include <xgrammar/xgrammar.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "common/check.h"
#include "common/token_mask.h"
#include "grammar/pieces/piece_format.h"

namespace cistern {
namespace {

using nlohmann::json;

constexpr int kMaxSteps = 3000;
constexpr int kNumByteTokens = 256;

// Each byte is the token of its own number. Longer ones cross from rule to rule, as a model's do.
std::vector<std::string> MakeVocabulary() {
  std::vector<std::string> tokens;
  tokens.reserve(kNumByteTokens);
  for (int byte = 0; byte < kNumByteTokens; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  tokens.insert(tokens.end(), {"{\"",      "\":",
                               "\": \"",   "\",",
                               "\", \"",   "\"}",
                               "\"]",      "\"\n",
                               "},",       "]}",
                               "[]",       "{}",
                               "\"\"",     ",\n  ",
                               "\n\n",     "  ",
                               "a\"",      "ab",
                               " the",     "aaaaaaaa",
                               "00",       "10",
                               "99",       ".5",
                               "0,",       "\\\"",
                               "\\n",      "a\\n",
                               "\\\\\"",   "\\ud83d",
                               "\\ude00",  "\\u0061",
                               "true",     " true",
                               " \"",      "null",
                               "é",        "٣",
                               "\u00a0",   "\u2028",
                               "😀",       "</parameter>",
                               "<escape>", "\n</parameter>\n"});
  return tokens;
}

class Walker {
 public:
  Walker(const xgrammar::CompiledGrammar& grammar, const std::vector<std::string>& tokens,
         uint32_t seed)
      : matcher_(grammar), tokens_(tokens), random_(seed) {}

  int num_stuck() const { return num_stuck_; }

  bool Accepts(std::string_view text) {
    matcher_.Reset();
    while (!text.empty()) {
      int token = std::ssize(tokens_) - 1;
      while (!text.starts_with(tokens_[token])) --token;
      if (std::ranges::count(Allowed(), token) == 0) return false;
      Take(token);
      text.remove_prefix(tokens_[token].size());
    }
    return matcher_.IsCompleted();
  }

  // Chance alone seldom spells a word that a pattern asks for, so parts of `source` are copied.
  std::optional<std::string> Walk(std::string_view source) {
    matcher_.Reset();
    const int patience = 2 << Below(7);
    std::string text;
    std::string_view copying;
    for (int step = 0; step < kMaxSteps; ++step) {
      const std::vector<int> allowed = Allowed();
      const bool hurry = Below(step + 4 * patience) >= 4 * patience - 1 || Below(16) == 0;
      if (matcher_.IsCompleted() && (hurry || allowed.empty())) return text;
      if (allowed.empty()) {
        ++num_stuck_;
        break;
      }
      if (copying.empty() && Below(4) == 0)
        copying = source.substr(Below(source.size() + 1), 4 << Below(4));
      int token = allowed[Below(allowed.size())];
      if (!copying.empty() && std::ranges::count(allowed, static_cast<uint8_t>(copying[0])) > 0) {
        token = static_cast<uint8_t>(copying[0]);
        copying.remove_prefix(1);
      } else {
        copying = {};
        if (hurry) token = Closer(allowed).value_or(token);
      }
      Take(token);
      text += tokens_[token];
    }
    return std::nullopt;
  }

 private:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }

  std::optional<int> Closer(const std::vector<int>& allowed) {
    std::vector<int> closers;
    for (const int token : allowed) {
      const std::string& text = tokens_[token];
      if (text == "\"" || text == "}" || text == "]" || text.ends_with(">\n") ||
          text.ends_with(">"))
        closers.push_back(token);
    }
    if (closers.empty()) return std::nullopt;
    return closers[Below(closers.size())];
  }

  std::vector<int> Allowed() {
    int64_t num_words = MaskWordsFor(std::ssize(tokens_));
    std::vector<uint32_t> mask(num_words);
    DLTensor tensor{.data = mask.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &num_words};
    matcher_.FillNextTokenBitmask(&tensor);
    std::vector<int> allowed;
    for (int token = 0; token < std::ssize(tokens_); ++token) {
      if ((mask[token / 32] >> (token % 32) & 1) != 0) allowed.push_back(token);
    }
    return allowed;
  }

  void Take(int token) { CISTERN_CHECK(matcher_.AcceptToken(token)); }

  xgrammar::GrammarMatcher matcher_;
  const std::vector<std::string>& tokens_;
  std::mt19937 random_;
  int num_stuck_ = 0;
};

json Answer(const json& question, const std::vector<std::string>& tokens,
            xgrammar::GrammarCompiler& compiler) {
  const GrammarPiece piece = {.kind = question.at("kind").get<GrammarPiece::Kind>(),
                              .field = "field",
                              .text = question.at("text").get<std::string>(),
                              .style = question.at("style").get<GrammarPiece::Style>(),
                              .strict = question.at("strict").get<bool>(),
                              .quote = R"("<escape>")"};
  const absl::StatusOr<json> format = PieceFormat(piece);
  if (!format.ok()) return {{"error", MessageOf(format.status())}};

  const json tag = {{"type", "structural_tag"}, {"format", *format}};
  Walker walker(compiler.CompileStructuralTag(tag.dump()), tokens,
                question.at("seed").get<uint32_t>());
  json answer = {{"walked", json::array()}, {"accepted", json::array()}};
  for (int i = 0; i < question.at("walks").get<int>(); ++i) {
    if (const auto text = walker.Walk(piece.text)) answer["walked"].push_back(*text);
  }
  for (const json& offer : question.at("offers"))
    answer["accepted"].push_back(walker.Accepts(offer.get<std::string>()));
  answer["stuck"] = walker.num_stuck();
  return answer;
}

}  // namespace
}  // namespace cistern

int main() {
  const std::vector<std::string> tokens = cistern::MakeVocabulary();
  const xgrammar::TokenizerInfo info(tokens, xgrammar::VocabType::RAW, std::nullopt,
                                     /*stop_token_ids=*/std::vector<int32_t>());
  xgrammar::GrammarCompiler compiler(info, /*max_threads=*/1, /*cache_enabled=*/false,
                                     /*max_memory_bytes=*/-1, /*enable_dynamic_compilation=*/true);
  // Printing a walk that is not valid UTF-8 throws, which fails the test.
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << cistern::Answer(nlohmann::json::parse(line), tokens, compiler) << '\n'
              << std::flush;
  }
}
