#include "scheduler/text/pipeline/stages.h"

#include <algorithm>
#include <utility>

#include "scheduler/text/pipeline/decoder.h"

namespace cistern::pipeline {

absl::StatusOr<Stages> Stages::FromJson(absl::StatusOr<TokenizerFile> file) {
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
  ASSIGN_OR_RETURN(stages.post_processor,
                   PostProcessor::Read(root["post_processor"], stages.vocab_size()));
  return stages;
}

int Stages::vocab_size() const {
  int size = model.vocabulary().size();
  for (const AddedToken& token : added.all()) size = std::max(size, token.id + 1);
  return size;
}

std::string_view Stages::BytesOf(TokenId token) const {
  if (const AddedToken* found = added.FindId(token)) return found->bytes;
  return token >= 0 && token < decoded.size() ? decoded[token] : model.vocabulary().BytesOf(token);
}

}  // namespace cistern::pipeline
