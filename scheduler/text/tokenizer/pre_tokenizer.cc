#include "scheduler/text/tokenizer/pre_tokenizer.h"

#include <optional>
#include <string>
#include <utility>

#include "scheduler/text/tokenizer/bpe.h"
#include "scheduler/text/tokenizer/byte_alphabet.h"
#include "scheduler/text/tokenizer/unicode.h"

namespace cistern::tokenizer {
namespace {

// The patterns that the `tokenizers` library has built in for ByteLevel and for Whitespace.
constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kWordsAndSymbols = R"([\w\u200C\u200D]+|[^\w\u200C\u200D\s]+)";

}  // namespace

absl::StatusOr<PreTokenizer> PreTokenizer::Read(const Setting& pre_tokenizer) {
  ASSIGN_OR_RETURN(const std::vector<Setting> steps, pre_tokenizer.AsSteps("pretokenizers"));
  PreTokenizer result;
  int num_rewrites = 0;  // Each copies the text, and EncodeWorkingBytes allows one such copy.
  for (const Setting& step : steps) {
    const std::string_view type = step["type"].AsString().value_or("");
    if (type == "ByteLevel" || type == "Metaspace") {
      ++num_rewrites;
      RETURN_IF_ERROR(type == "ByteLevel" ? result.ReadByteLevel(step)
                                          : result.ReadMetaspace(step));
    } else {
      ASSIGN_OR_RETURN(Split split, ReadSplit(step));
      result.steps_.emplace_back(std::move(split));
    }
  }
  if (num_rewrites > 1) return Invalid("pre_tokenizer may have one ByteLevel or Metaspace step");
  if (result.alphabet_ == Alphabet::kCharacters) return result;
  if (std::holds_alternative<ToByteAlphabet>(result.steps_.back())) {
    result.steps_.pop_back();
  } else {
    result.steps_.emplace_back(FromByteAlphabet{});
  }
  return result;
}

absl::Status PreTokenizer::ReadByteLevel(const Setting& step) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, step["add_prefix_space"].AsBool(true));
  ASSIGN_OR_RETURN(const bool use_regex, step["use_regex"].AsBool(true));
  if (add_prefix_space) steps_.emplace_back(AddPrefixSpace{});
  if (use_regex) {
    ASSIGN_OR_RETURN(Pattern pattern, Pattern::FromRegex(kByteLevelWords));
    steps_.emplace_back(Split{std::move(pattern), Behavior::kIsolated});
  }
  steps_.emplace_back(ToByteAlphabet{});
  alphabet_ = Alphabet::kBytes;
  return absl::OkStatus();
}

absl::Status PreTokenizer::ReadMetaspace(const Setting& step) {
  ASSIGN_OR_RETURN(Metaspace metaspace, Metaspace::Read(step));
  ASSIGN_OR_RETURN(Pattern mark, Pattern::FromString(metaspace.mark));
  ASSIGN_OR_RETURN(const bool split, step["split"].AsBool(true));
  steps_.emplace_back(std::move(metaspace));
  if (split) steps_.emplace_back(Split{std::move(mark), Behavior::kMergedWithNext});
  return absl::OkStatus();
}

absl::StatusOr<PreTokenizer::Behavior> PreTokenizer::ReadBehavior(const Setting& behavior) {
  if (behavior.is_null()) return Behavior::kIsolated;
  ASSIGN_OR_RETURN(const std::string_view name, behavior.AsString());
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  return behavior.Unsupported();
}

absl::StatusOr<PreTokenizer::Split> PreTokenizer::ReadSplit(const Setting& step) {
  ASSIGN_OR_RETURN(const std::string_view type, step["type"].AsString());
  if (type == "Split") {
    ASSIGN_OR_RETURN(Pattern pattern, Pattern::Read(step["pattern"]));
    ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(step["behavior"]));
    ASSIGN_OR_RETURN(const bool invert, step["invert"].AsBool(false));
    return Split{std::move(pattern), behavior, invert};
  }
  if (type == "Digits") {
    ASSIGN_OR_RETURN(const bool individual, step["individual_digits"].AsBool(false));
    return Split{Pattern(IsNumeric), individual ? Behavior::kIsolated : Behavior::kContiguous};
  }
  if (type == "Punctuation") {
    ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(step["behavior"]));
    return Split{Pattern(IsPunctuation), behavior};
  }
  if (type == "Whitespace") {
    ASSIGN_OR_RETURN(Pattern pattern, Pattern::FromRegex(kWordsAndSymbols));
    return Split{std::move(pattern), Behavior::kRemoved, /*invert=*/true};
  }
  if (type == "WhitespaceSplit") return Split{Pattern(IsWhitespace), Behavior::kRemoved};
  return step["type"].Unsupported();
}

bool PreTokenizer::Split::Joins(bool left_is_match, bool right_is_match) const {
  switch (behavior) {
    case Behavior::kMergedWithPrevious:
      return !left_is_match && right_is_match;
    case Behavior::kMergedWithNext:
      return left_is_match && !right_is_match;
    case Behavior::kContiguous:
      return left_is_match == right_is_match;
    default:
      return false;
  }
}

absl::Status PreTokenizer::Split::Apply(std::string_view text, Visitor next) const {
  std::string_view piece = text.substr(0, 0);
  bool after_match = false;
  RETURN_IF_ERROR(pattern.Partition(text, [&](std::string_view part, bool matches_pattern) {
    const bool is_match = matches_pattern != invert;
    if (Joins(std::exchange(after_match, is_match), is_match)) {
      piece = {piece.data(), piece.size() + part.size()};
      return absl::OkStatus();
    }
    if (is_match && behavior == Behavior::kRemoved) part = {};
    return next(std::exchange(piece, part));
  }));
  return next(piece);
}

absl::Status PreTokenizer::Run(std::span<const Step> steps, std::string_view piece, Context context,
                               Visitor visit) {
  if (piece.empty()) return absl::OkStatus();
  if (steps.empty()) return visit(piece);
  const Step& step = steps.front();
  const auto next = [&](std::string_view part) {
    return Run(steps.subspan(1), part, context, visit);
  };
  if (const Split* split = std::get_if<Split>(&step)) return split->Apply(piece, next);
  if (const Metaspace* metaspace = std::get_if<Metaspace>(&step)) {
    ASSIGN_OR_RETURN(const std::string marked,
                     metaspace->Apply(piece, piece.data() == context.start, context.max_bytes));
    return next(marked);
  }
  if (std::holds_alternative<AddPrefixSpace>(step)) {
    if (piece.starts_with(' ')) return next(piece);
    std::string spaced(piece.size() + 1, ' ');
    piece.copy(&spaced[1], piece.size());
    return next(spaced);
  }
  if (std::holds_alternative<ToByteAlphabet>(step)) {
    RETURN_IF_ERROR(CheckWordSize(piece));
    return next(SpellBytes(piece));
  }
  return next(*ReadSpelling(piece));
}

}  // namespace cistern::tokenizer
