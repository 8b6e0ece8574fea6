#include "scheduler/text/tokenizer/normalizer.h"

#include <algorithm>
#include <utility>

#include "common/utf8.h"
#include "scheduler/text/tokenizer/tokenizer.h"
#include "scheduler/text/tokenizer/unicode.h"

namespace cistern::tokenizer {
namespace {

absl::StatusOr<Normalizer::Step> ReadStep(const Setting& step) {
  ASSIGN_OR_RETURN(const std::string_view type, step["type"].AsString());
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return NormalForm{.compose = type.ends_with('C'), .compatibility = type.starts_with("NFK")};
  }
  if (type == "Lowercase") return Normalizer::Lowercase{};
  if (type == "StripAccents") return Normalizer::StripAccents{};
  if (type == "Strip") {
    ASSIGN_OR_RETURN(const bool left, step["strip_left"].AsBool(true));
    ASSIGN_OR_RETURN(const bool right, step["strip_right"].AsBool(true));
    return Normalizer::Strip{left, right};
  }
  if (type == "Prepend") {
    ASSIGN_OR_RETURN(const std::string_view prefix, step["prepend"].AsString());
    return Normalizer::Prepend{std::string(prefix)};
  }
  if (type == "Replace") {
    ASSIGN_OR_RETURN(Pattern pattern, Pattern::Read(step["pattern"]));
    ASSIGN_OR_RETURN(const std::string_view replacement, step["content"].AsString());
    return Normalizer::Replace{std::move(pattern), std::string(replacement)};
  }
  return step["type"].Unsupported();
}

// Runs one step over a text, into a buffer that never grows.
class Rewriter {
 public:
  Rewriter(std::string_view text, size_t max_bytes) : text_(text), max_bytes_(max_bytes) {
    out_.reserve(max_bytes);
  }

  std::string TakeResult() && { return std::move(out_); }

  absl::Status operator()(NormalForm form) {
    if (std::ranges::all_of(text_, [](uint8_t byte) { return byte < 0x80; })) return Write(text_);
    return ToNormalForm(text_, form, [this](char32_t character) { return Write(character); });
  }

  absl::Status operator()(Normalizer::Lowercase /*step*/) {
    while (!text_.empty()) {
      std::string lowercase;
      AppendLowercase(PopFirstCharacter(text_), lowercase);
      RETURN_IF_ERROR(Write(lowercase));
    }
    return absl::OkStatus();
  }

  absl::Status operator()(Normalizer::StripAccents /*step*/) {
    while (!text_.empty()) {
      const char32_t character = PopFirstCharacter(text_);
      if (!IsMark(character)) RETURN_IF_ERROR(Write(character));
    }
    return absl::OkStatus();
  }

  absl::Status operator()(Normalizer::Strip step) {
    if (step.left) text_ = TrimLeadingWhitespace(text_);
    if (step.right) text_ = TrimTrailingWhitespace(text_);
    return Write(text_);
  }

  absl::Status operator()(const Normalizer::Prepend& step) {
    if (!text_.empty()) RETURN_IF_ERROR(Write(step.text));
    return Write(text_);
  }

  absl::Status operator()(const Normalizer::Replace& step) {
    return step.pattern.Partition(text_, [&](std::string_view part, bool is_match) {
      return is_match ? Write(step.replacement) : Write(part);
    });
  }

 private:
  absl::Status Write(std::string_view part) {
    if (part.size() > max_bytes_ - out_.size()) {
      return absl::OutOfRangeError(
          fmt::format("normalizing makes the text longer than {} bytes", max_bytes_));
    }
    out_ += part;
    return absl::OkStatus();
  }

  absl::Status Write(char32_t character) {
    std::string bytes;
    AppendCharacter(character, bytes);
    return Write(bytes);
  }

  std::string_view text_;
  size_t max_bytes_;
  std::string out_;
};

}  // namespace

absl::StatusOr<Normalizer> Normalizer::Read(const Setting& normalizer) {
  ASSIGN_OR_RETURN(const std::vector<Setting> steps, normalizer.AsSteps("normalizers"));
  Normalizer result;
  for (const Setting& setting : steps) {
    ASSIGN_OR_RETURN(Step step, ReadStep(setting));
    result.steps_.push_back(std::move(step));
  }
  return result;
}

Normalizer Normalizer::ForSentencePiece(PrependScheme prefix) {
  const std::string mark(kSpaceMark);
  const Pattern::CharacterTest is_space = [](char32_t character) { return character == ' '; };
  Normalizer result;
  result.steps_.emplace_back(Prepend{mark, prefix});
  result.steps_.emplace_back(Replace{Pattern(is_space), mark});
  return result;
}

absl::StatusOr<std::string_view> Normalizer::Apply(std::string_view text, std::string& storage,
                                                   bool starts_text) const {
  const size_t max_bytes = MaxNormalizedBytes(text.size());
  for (const Step& step : steps_) {
    const Prepend* prepend = std::get_if<Prepend>(&step);
    if (prepend != nullptr && !GetsPrefix(prepend->prefix, starts_text)) continue;
    Rewriter rewriter(text, max_bytes);
    RETURN_IF_ERROR(std::visit(rewriter, step));
    storage = std::move(rewriter).TakeResult();
    text = storage;
  }
  return text;
}

}  // namespace cistern::tokenizer
