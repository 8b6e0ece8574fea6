#include "scheduler/text/tokenizer/decoder.h"

#include <absl/strings/str_replace.h>

#include <optional>
#include <span>
#include <vector>

#include "scheduler/text/tokenizer/byte_alphabet.h"
#include "scheduler/text/tokenizer/metaspace.h"

namespace cistern::tokenizer {
namespace {

std::string_view TypeOf(const Setting& step) { return step["type"].AsString().value_or(""); }

absl::Status CheckByteLevel(std::span<const Setting> steps) {
  for (const Setting& step : steps) {
    if (TypeOf(step) != "ByteLevel") return step["type"].Unsupported();
  }
  return steps.size() == 1 ? absl::OkStatus() : Invalid("decoder must be one ByteLevel step");
}

}  // namespace

absl::StatusOr<Decoder> Decoder::Read(const Setting& decoder, Alphabet alphabet) {
  ASSIGN_OR_RETURN(const std::vector<Setting> steps, decoder.AsSteps("decoders"));
  Decoder result;
  result.alphabet_ = alphabet;
  if (alphabet == Alphabet::kBytes) {
    RETURN_IF_ERROR(CheckByteLevel(steps));
    return result;
  }
  if (steps.empty()) return decoder.Unsupported();

  // Each of these may come once, and in this order.
  auto step = steps.begin();
  const auto is_next = [&](std::string_view type) {
    return step != steps.end() && TypeOf(*step) == type;
  };
  if (is_next("Replace")) {
    RETURN_IF_ERROR(result.ReadReplace(*step++));
  } else if (is_next("Metaspace")) {
    ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Read(*step++));
    result.space_mark_ = metaspace.mark;
    result.strips_leading_space_ = metaspace.prefix != PrependScheme::kNever;
  }
  result.byte_fallback_ = is_next("ByteFallback");
  if (result.byte_fallback_) ++step;
  if (is_next("Fuse")) {
    ++step;
    if (is_next("Strip") && !result.strips_leading_space_) {
      RETURN_IF_ERROR(result.ReadStrip(*step++));
    }
  }
  if (is_next("ByteLevel")) return Invalid("a ByteLevel decoder needs a ByteLevel pre_tokenizer");
  if (step != steps.end()) return (*step)["type"].Unsupported();
  return result;
}

Decoder Decoder::ForSentencePiece(bool strips_leading_space) {
  Decoder result;
  result.space_mark_ = kSpaceMark;
  result.byte_fallback_ = true;
  result.strips_leading_space_ = strips_leading_space;
  return result;
}

absl::Status Decoder::ReadReplace(const Setting& step) {
  space_mark_ = step["pattern"]["String"].AsString().value_or("");
  if (space_mark_.empty()) return step["pattern"].Unsupported();
  if (step["content"].AsString().value_or("") != " ") return step["content"].Unsupported();
  return absl::OkStatus();
}

absl::Status Decoder::ReadStrip(const Setting& step) {
  if (step["content"].AsString().value_or("") != " ") return step["content"].Unsupported();
  if (!step["stop"].is_empty()) return step["stop"].Unsupported();
  strips_leading_space_ = !step["start"].is_empty();
  if (strips_leading_space_ && step["start"].AsTokenId().value_or(0) != 1) {
    return step["start"].Unsupported();
  }
  return absl::OkStatus();
}

std::string Decoder::BytesOf(std::string_view spelling) const {
  std::string bytes(spelling);
  if (alphabet_ == Alphabet::kBytes) return ReadSpelling(spelling).value_or(bytes);
  if (const std::optional<char> byte = ReadFallbackByte(spelling); byte && byte_fallback_) {
    return {*byte};
  }
  if (!space_mark_.empty()) absl::StrReplaceAll({{space_mark_, " "}}, &bytes);
  return bytes;
}

}  // namespace cistern::tokenizer
