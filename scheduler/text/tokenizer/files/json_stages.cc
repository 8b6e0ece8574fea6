#include "scheduler/text/tokenizer/files/json_stages.h"

#include <algorithm>
#include <utility>

#include "scheduler/text/tokenizer/decoder.h"
#include "scheduler/text/tokenizer/files/declared_tokens.h"

namespace cistern::tokenizer {
namespace {

absl::Status AddDeclaredTokens(const Setting& files, const Decoder& decoder, int model_vocab_size,
                               Stages& stages) {
  const Vocabulary& vocabulary = stages.model.vocabulary();
  ASSIGN_OR_RETURN(std::vector<DeclaredToken> declared, ReadDeclaredTokens(files, stages.added));
  std::string first_left_out;
  std::string id_notice;
  for (auto& [token, stated_id] : declared) {
    const TokenId id = stages.added.IdFor(token.content, vocabulary);
    if (id >= model_vocab_size && stages.added.FindId(id) == nullptr) {
      if (first_left_out.empty()) first_left_out = token.content;
      continue;
    }
    if (id_notice.empty() && stated_id.value_or(id) != id) {
      id_notice =
          fmt::format("the tokenizer's settings give '{}' the id {}; it has {}, as in transformers",
                      token.content, *stated_id, id);
    }
    RETURN_IF_ERROR(stages.added.Add(std::move(token), vocabulary, stages.normalizer, decoder));
  }
  if (!id_notice.empty()) stages.notices.push_back(id_notice);
  if (!first_left_out.empty()) {
    stages.notices.push_back(fmt::format(
        "the tokenizer's settings add more tokens than the model's {}: from '{}' on they are text",
        model_vocab_size, first_left_out));
  }
  return absl::OkStatus();
}

// The id of bos_token or eos_token, as a list of one. Empty if there is no such token.
std::vector<TokenId> NamedTokenIds(const Setting& files, std::string_view name,
                                   std::string_view default_text, const Stages& stages) {
  const Setting setting = TokenSetting(files, name);
  const AddedToken* token = stages.added.FindContent(ReadTokenText(setting).value_or(default_text));
  return token == nullptr ? std::vector<TokenId>() : std::vector{token->id};
}

// Applies add_bos_token and add_eos_token. With a tokenizer.json, transformers 4 applies both and
// transformers 5 neither. A model that was trained with BOS answers worse without it, so BOS is
// added if either file asks for it. add_eos_token is applied only to a vocab.json: with a
// tokenizer.json, an EOS that it does not add itself would end the prompt.
absl::Status ApplyBosAndEosSettings(const Setting& files, bool from_vocab_files, Stages& stages) {
  const Setting config = files["tokenizer_config"];
  PostProcessor& post_processor = stages.post_processor;
  ASSIGN_OR_RETURN(const bool add_bos,
                   config["add_bos_token"].AsBool(!post_processor.prefix.empty()));
  ASSIGN_OR_RETURN(const bool add_eos,
                   config["add_eos_token"].AsBool(!post_processor.suffix.empty()));
  const std::vector<TokenId> bos = NamedTokenIds(files, "bos_token", "<s>", stages);
  if (from_vocab_files) {
    if (add_bos) post_processor.prefix = bos;
    if (add_eos) post_processor.suffix = NamedTokenIds(files, "eos_token", "</s>", stages);
    return absl::OkStatus();
  }
  const auto note_unapplied = [&](std::string_view name) {
    stages.notices.push_back(fmt::format(
        "{} in tokenizer_config.json disagrees with tokenizer.json, and is not applied", name));
  };
  if (add_bos && post_processor.prefix.empty() && !bos.empty()) {
    post_processor.prefix = bos;
    post_processor.prefix_once = true;
    stages.notices.emplace_back(
        "tokenizer_config.json has add_bos_token, and tokenizer.json adds no BOS token: prompts "
        "get one BOS, as in transformers 4");
  } else if (add_bos == post_processor.prefix.empty()) {
    note_unapplied("add_bos_token");
  }
  if (add_eos == post_processor.suffix.empty()) note_unapplied("add_eos_token");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Stages> StagesFromJson(absl::StatusOr<TokenizerFile> file, const Setting& files,
                                      int model_vocab_size) {
  RETURN_IF_ERROR(file.status());
  const Setting root(*file->settings);
  ASSIGN_OR_RETURN(PreTokenizer pre_tokenizer, PreTokenizer::Read(root["pre_tokenizer"]));
  const Alphabet alphabet = pre_tokenizer.alphabet();
  ASSIGN_OR_RETURN(Bpe model, Bpe::Read(root["model"], std::move(file->tables), alphabet));
  Stages stages{.model = std::move(model), .pre_tokenizer = std::move(pre_tokenizer)};
  const Vocabulary& vocabulary = stages.model.vocabulary();

  ASSIGN_OR_RETURN(stages.normalizer, Normalizer::Read(root["normalizer"]));
  ASSIGN_OR_RETURN(const Decoder decoder, Decoder::Read(root["decoder"], alphabet));
  stages.strips_leading_space = decoder.strips_leading_space();
  if (alphabet == Alphabet::kCharacters) {
    for (TokenId token = 0; token < vocabulary.size(); ++token) {
      stages.decoded.Append(decoder.BytesOf(vocabulary.BytesOf(token)));
    }
  }
  ASSIGN_OR_RETURN(stages.added,
                   AddedTokens::Read(root["added_tokens"], vocabulary, stages.normalizer, decoder));
  RETURN_IF_ERROR(AddDeclaredTokens(files, decoder, model_vocab_size, stages));
  ASSIGN_OR_RETURN(stages.post_processor,
                   PostProcessor::Read(root["post_processor"], stages.vocab_size()));
  RETURN_IF_ERROR(ApplyBosAndEosSettings(files, file->from_vocab_files, stages));
  return stages;
}

}  // namespace cistern::tokenizer
