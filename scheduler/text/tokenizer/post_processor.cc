#include "scheduler/text/tokenizer/post_processor.h"

#include <algorithm>
#include <string_view>

namespace cistern::tokenizer {
namespace {

absl::Status AppendIds(const Setting& special_token, std::vector<TokenId>& out) {
  ASSIGN_OR_RETURN(const std::vector<Setting> ids, special_token["ids"].AsList());
  for (const Setting& id : ids) {
    ASSIGN_OR_RETURN(out.emplace_back(), id.AsTokenId());
  }
  return absl::OkStatus();
}

absl::StatusOr<PostProcessor> ReadTemplate(const Setting& step) {
  ASSIGN_OR_RETURN(const std::vector<Setting> pieces, step["single"].AsList());
  PostProcessor result;
  int num_texts = 0;
  for (const Setting& piece : pieces) {
    if (const Setting text = piece["Sequence"]; !text.is_null()) {
      if (text["id"].AsString().value_or("") != "A") return text["id"].Unsupported();
      ++num_texts;
      continue;
    }
    ASSIGN_OR_RETURN(const std::string_view name, piece["SpecialToken"]["id"].AsString());
    RETURN_IF_ERROR(
        AppendIds(step["special_tokens"][name], num_texts == 0 ? result.prefix : result.suffix));
  }
  if (num_texts != 1) return Invalid("{}.single must have the text exactly once", step.path());
  return result;
}

// Reads ["<s>", 0].
absl::StatusOr<TokenId> ReadNamedId(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::vector<Setting> pair, setting.AsList());
  if (pair.size() != 2) return Invalid("{} must be a token and its id", setting.path());
  return pair[1].AsTokenId();
}

absl::StatusOr<PostProcessor> ReadStep(const Setting& step, std::string_view type) {
  if (type == "TemplateProcessing") return ReadTemplate(step);
  if (type != "RobertaProcessing" && type != "BertProcessing") return step["type"].Unsupported();
  ASSIGN_OR_RETURN(const TokenId first, ReadNamedId(step["cls"]));
  ASSIGN_OR_RETURN(const TokenId last, ReadNamedId(step["sep"]));
  return PostProcessor{{first}, {last}};
}

}  // namespace

absl::StatusOr<PostProcessor> PostProcessor::Read(const Setting& post_processor, int vocab_size) {
  ASSIGN_OR_RETURN(const std::vector<Setting> steps, post_processor.AsSteps("processors"));
  PostProcessor result;
  int num_steps = 0;
  for (const Setting& step : steps) {
    ASSIGN_OR_RETURN(const std::string_view type, step["type"].AsString());
    if (type == "ByteLevel") continue;  // It changes only offsets.
    if (++num_steps > 1) return Invalid("post_processor has more than one step that adds tokens");
    ASSIGN_OR_RETURN(result, ReadStep(step, type));
  }
  const auto is_unknown = [vocab_size](TokenId token) { return token >= vocab_size; };
  if (std::ranges::any_of(result.prefix, is_unknown) ||
      std::ranges::any_of(result.suffix, is_unknown)) {
    return Invalid("post_processor adds a token that is not in the vocabulary");
  }
  return result;
}

}  // namespace cistern::tokenizer
