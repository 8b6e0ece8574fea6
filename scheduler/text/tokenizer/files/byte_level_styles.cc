#include "scheduler/text/tokenizer/files/byte_level_styles.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

namespace cistern::tokenizer {
namespace {

constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
    R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kSeedCoderWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kGpt4oWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kBloomWords =
    R"( ?[^(\s|.,!?\u2026\u3002\uFF0C\u3001\u0964\u06D4\u060C)]+)";

constexpr std::string_view kDeepSeekAsianWords = R"([\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+)";

// Most of the letters that have a case.
constexpr std::string_view kDeepSeekCasedWords =
    R"(\s?[A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293)"
    R"(\u0295-\u02AF\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C)"
    R"(\u038E-\u03A1\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5)"
    R"(\u13A0-\u13F5\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77)"
    R"(\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59)"
    R"(\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC)"
    R"(\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107)"
    R"(\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128\u212A-\u212D\u212F-\u2134\u2139)"
    R"(\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4\u2CEB-\u2CEE)"
    R"(\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E)"
    R"(\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\x{10400}-\x{1044F})"
    R"(\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2})"
    R"(\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+)";

constexpr std::string_view kDeepSeekSymbols =
    R"(\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+)";

constexpr std::string_view kDeepSeek3Words =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

// llama.cpp approximates some of these regexes, and skips NFC. These are the models' own.
constexpr ByteLevelStyle kStyles[] = {
    {.names = "gpt-2 phi-2 mellum trillion", .splits_as_gpt2 = true},
    {.names = "mpt olmo", .nfc = true, .splits_as_gpt2 = true},
    {.names = "smollm starcoder refact minerva-7b",
     .splits_each_digit = true,
     .splits_as_gpt2 = true},
    {.names = "command-r", .nfc = true, .splits_each_digit = true, .splits_as_gpt2 = true},
    {.names = "llama-bpe llama3 llama-v3 falcon3 midm-2.0",
     .splits = {kLlama3Words},
     .ignore_merges = true,
     .adds_bos = true},
    {.names = "dbrx smaug-bpe", .splits = {kLlama3Words}},
    {.names = "qwen2 deepseek-r1-qwen megrez", .nfc = true, .splits = {kQwen2Words}},
    // As in llama.cpp's sample of it, this has NFC only if the file asks for that.
    {.names = "qwen35", .splits = {kQwen35Words}},
    {.names = "seed-coder", .splits = {kSeedCoderWords}},
    {.names = "tekken pixtral", .splits = {kTekkenWords}, .ignore_merges = true, .adds_bos = true},
    {.names = "gpt-4o", .splits = {kGpt4oWords}},
    {.names = "poro-chat bloom", .splits = {kBloomWords}},
    {.names = "viking", .splits = {kBloomWords}, .splits_each_digit = true},
    {.names = "deepseek-llm",
     .splits = {R"([\r\n])", kDeepSeekCasedWords, kDeepSeekSymbols, R"(\s+$)", kDeepSeekAsianWords},
     .splits_each_digit = true},
    {.names = "deepseek-coder",
     .splits = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", kDeepSeekAsianWords},
     .splits_each_digit = true},
    {.names = "deepseek-v3",
     .splits = {R"(\p{N}{1,3})", R"([\u4E00-\u9FA5\u3040-\u30FF]+)", kDeepSeek3Words}},
};

std::vector<std::string> NamesOfStyle(const ByteLevelStyle& style) {
  return absl::StrSplit(std::string(style.names), ' ');
}

}  // namespace

const ByteLevelStyle* ByteLevelStyle::Find(std::string_view name) {
  for (const ByteLevelStyle& style : kStyles) {
    if (std::ranges::count(NamesOfStyle(style), name) > 0) return &style;
  }
  return nullptr;
}

std::string ByteLevelStyle::ListNames() {
  std::vector<std::string> all;
  for (const ByteLevelStyle& style : kStyles) {
    for (std::string& name : NamesOfStyle(style)) all.push_back(std::move(name));
  }
  std::ranges::sort(all);
  return fmt::format("{}", fmt::join(all, ", "));
}

nlohmann::json ByteLevelStyle::ToJson(bool add_prefix_space) const {
  using Json = nlohmann::json;
  Json steps = Json::array();
  for (const std::string_view regex : splits) {
    if (!regex.empty()) steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", regex}}}});
  }
  if (splits_each_digit) steps.push_back({{"type", "Digits"}, {"individual_digits", true}});
  steps.push_back({{"type", "ByteLevel"},
                   {"add_prefix_space", add_prefix_space},
                   {"use_regex", splits_as_gpt2}});
  return {{"model", {{"type", "BPE"}, {"ignore_merges", ignore_merges}}},
          {"normalizer", nfc ? Json{{"type", "NFC"}} : Json()},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", std::move(steps)}}},
          {"decoder", {{"type", "ByteLevel"}}}};
}

}  // namespace cistern::tokenizer
