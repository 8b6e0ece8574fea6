#include "scheduler/text/tokenizer/tokenizer.h"

#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/json_file.h"
#include "common/os/file.h"
#include "common/utf8.h"
#include "scheduler/text/tokenizer/files/json_stages.h"
#include "scheduler/text/tokenizer/files/model_folder.h"
#include "scheduler/text/tokenizer/files/sentencepiece_stages.h"
#include "scheduler/text/tokenizer/marker_set.h"

namespace cistern {
namespace {

using tokenizer::AddedToken;
using tokenizer::Setting;
using tokenizer::Stages;
using tokenizer::TokenFinder;
using tokenizer::TokenizerFile;

constexpr ByteRange kWholeText[] = {{0, std::numeric_limits<size_t>::max()}};

// An upper bound on the memory of the compiled patterns of a usual tokenizer.json.
constexpr int64_t kPatternBytes = 256 * kKiB;

// Collects the result of one call to Encode, and enforces its `max_tokens`.
class TokenList {
 public:
  explicit TokenList(int64_t max_tokens) : max_tokens_(max_tokens) {}

  absl::Status Append(std::span<const TokenId> tokens) {
    if (std::ssize(tokens_) + std::ssize(tokens) > max_tokens_) {
      return absl::OutOfRangeError(fmt::format("the text has more than {} tokens", max_tokens_));
    }
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    return absl::OkStatus();
  }

  absl::Status Append(TokenId token) { return Append({&token, 1}); }

  std::vector<TokenId> Take() && { return std::move(tokens_); }

 private:
  int64_t max_tokens_;
  std::vector<TokenId> tokens_;
};

absl::StatusOr<Stages> StagesWithoutSettings(absl::StatusOr<TokenizerFile> file) {
  const nlohmann::json no_files;
  return tokenizer::StagesFromJson(std::move(file), Setting(no_files), tokenizer::kMaxVocabSize);
}

}  // namespace

struct Tokenizer::Parts : Stages {
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Assemble(absl::StatusOr<Stages> stages);

  void IndexAddedTokens();
  void MeasureTokens();

  // Encodes one segment: the text between two of the added tokens that are matched before
  // normalizing. `finder` finds the added tokens that are matched after it.
  absl::Status EncodeSegment(std::string_view text, bool starts_text, const TokenFinder& finder,
                             bool allow_guarded, TokenList& out) const;

  // Whether normalizing may turn part of the text into a special token.
  bool NormalizesToSpecialToken(std::string_view text) const;

  TokenFinder before_normalizing;
  TokenFinder after_normalizing;
  TokenFinder special;
  TokenFinder special_after_normalizing;

  // Normalizing moves bytes, so literal ranges do not apply to a normalized text. For a text with
  // literal ranges, this finder matches every special token before normalizing instead.
  TokenFinder before_normalizing_or_special;

  int num_ids = 0;
  int max_token_bytes = 0;
  std::array<int, 256> tokens_of_byte{};  // How many tokens stand for that byte alone.
};

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Parts::Assemble(
    absl::StatusOr<Stages> stages) {
  RETURN_IF_ERROR(stages.status());
  auto parts = std::make_unique<Parts>(Parts{*std::move(stages)});
  parts->decoded.ShrinkToFit();
  parts->IndexAddedTokens();
  parts->MeasureTokens();
  return std::unique_ptr<Tokenizer>(new Tokenizer(std::move(parts)));
}

void Tokenizer::Parts::IndexAddedTokens() {
  constexpr auto kWritten = &AddedToken::content;
  constexpr auto kNormalized = &AddedToken::normalized_content;
  before_normalizing = added.FinderFor(kWritten, [](auto& token) { return !token.normalized; });
  after_normalizing = added.FinderFor(kNormalized, [](auto& token) { return token.normalized; });
  special = added.FinderFor(kWritten, [](auto& token) { return token.special; });
  special_after_normalizing =
      added.FinderFor(kNormalized, [](auto& token) { return token.special && token.normalized; });
  before_normalizing_or_special =
      added.FinderFor(kWritten, [](auto& token) { return token.special || !token.normalized; });
}

void Tokenizer::Parts::MeasureTokens() {
  num_ids = vocab_size();
  for (TokenId token = 0; token < num_ids; ++token) {
    const std::string_view bytes = BytesOf(token);
    max_token_bytes = std::max<int>(max_token_bytes, bytes.size());
    if (bytes.size() == 1) ++tokens_of_byte[static_cast<uint8_t>(bytes[0])];
  }
}

absl::Status Tokenizer::Parts::EncodeSegment(std::string_view text, bool starts_text,
                                             const TokenFinder& finder, bool allow_guarded,
                                             TokenList& out) const {
  std::string storage;
  ASSIGN_OR_RETURN(const std::string_view normalized, normalizer.Apply(text, storage, starts_text));
  const tokenizer::PreTokenizer::Context context{
      .start = starts_text ? normalized.data() : nullptr,
      .max_bytes = static_cast<size_t>(MaxNormalizedBytes(text.size()))};
  const auto encode_word = [&](std::string_view word) {
    return model.Encode(word, [&](std::span<const TokenId> tokens) { return out.Append(tokens); });
  };
  return finder.Partition(
      normalized, allow_guarded ? std::span<const ByteRange>() : kWholeText,
      [&](std::string_view plain) {
        return pre_tokenizer.ForEachWord(plain, context, encode_word);
      },
      [&](TokenId token) { return out.Append(token); });
}

bool Tokenizer::Parts::NormalizesToSpecialToken(std::string_view text) const {
  if (special_after_normalizing.empty() || !IsValidUtf8(text)) return false;
  std::string storage;
  const absl::StatusOr<std::string_view> normalized = normalizer.Apply(text, storage);
  return !normalized.ok() ||
         (*normalized != text && special_after_normalizing.Find(*normalized, 0));
}

Tokenizer::Tokenizer(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::LoadFolder(const std::filesystem::path& dir,
                                                                 int model_vocab_size) {
  return Parts::Assemble(tokenizer::ReadStages(dir, model_vocab_size));
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(
    const std::filesystem::path& tokenizer_json) {
  ASSIGN_OR_RETURN(std::string json, ReadTextFile(tokenizer_json));
  absl::StatusOr<std::unique_ptr<Tokenizer>> loaded =
      Parts::Assemble(StagesWithoutSettings(TokenizerFile::ParseAndFree(std::move(json))));
  if (!loaded.ok()) return WithContext(loaded.status(), tokenizer_json.string());
  return loaded;
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::FromJson(std::string_view json) {
  return Parts::Assemble(StagesWithoutSettings(TokenizerFile::Parse(json)));
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::FromSentencePiece(std::string_view model,
                                                                        std::string_view settings) {
  ASSIGN_OR_RETURN(const nlohmann::json files, ParseJsonObject(settings));
  return Parts::Assemble(tokenizer::StagesFromSentencePiece(model, Setting(files)));
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::Encode(std::string_view text,
                                                       const EncodeOptions& options) const {
  if (!IsValidUtf8(text)) return Invalid("the text is not valid UTF-8");
  const bool has_literal = !options.literal.empty();
  const TokenFinder* before =
      has_literal ? &parts_->before_normalizing_or_special : &parts_->before_normalizing;
  const TokenFinder* after = &parts_->after_normalizing;
  // The markers' finders cut the text into different segments, and each segment is normalized on
  // its own. So they are used only for a text that needs them.
  if (options.markers != nullptr &&
      options.markers->IsQuotedIn(text, options.literal, parts_->normalizer)) {
    before = &options.markers->before_normalizing();
    after = &options.markers->after_normalizing();
  }

  TokenList tokens(options.max_tokens);
  const tokenizer::PostProcessor& post_processor = parts_->post_processor;
  const bool has_prefix =
      post_processor.prefix_once && text.starts_with(TokenBytes(post_processor.prefix[0]));
  if (options.add_special_tokens && !has_prefix)
    RETURN_IF_ERROR(tokens.Append(post_processor.prefix));
  RETURN_IF_ERROR(before->Partition(
      text, options.literal,
      [&](std::string_view segment) {
        return parts_->EncodeSegment(segment, segment.data() == text.data(), *after, !has_literal,
                                     tokens);
      },
      [&](TokenId token) { return tokens.Append(token); }));
  if (options.add_special_tokens) RETURN_IF_ERROR(tokens.Append(post_processor.suffix));
  return std::move(tokens).Take();
}

std::string Tokenizer::Decode(std::span<const TokenId> tokens, bool skip_special_tokens) const {
  std::string text;
  Utf8Stream stream;
  for (const TokenId token : tokens) {
    if (!skip_special_tokens || !IsSpecial(token)) stream.Append(TokenBytes(token), text);
  }
  stream.Flush(text);
  if (strips_leading_space() && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

std::string_view Tokenizer::TokenBytes(TokenId token) const { return parts_->BytesOf(token); }

bool Tokenizer::strips_leading_space() const { return parts_->strips_leading_space; }

bool Tokenizer::IsRedundantByteToken(TokenId token) const {
  const std::string_view bytes = TokenBytes(token);
  if (bytes.size() != 1) return false;
  const auto byte = static_cast<uint8_t>(bytes[0]);
  return parts_->tokens_of_byte[byte] > 1 && parts_->model.TokenOfByte(byte) == token;
}

bool Tokenizer::IsSpecial(TokenId token) const {
  const AddedToken* added = parts_->added.FindId(token);
  return added != nullptr && added->special;
}

std::optional<TokenId> Tokenizer::FindToken(std::string_view content) const {
  if (const AddedToken* added = parts_->added.FindContent(content)) return added->id;
  if (!IsValidUtf8(content)) return std::nullopt;
  return parts_->model.vocabulary().FindSpelling(content);
}

std::vector<ByteRange> Tokenizer::FindSpecialTokens(std::string_view text) const {
  if (parts_->NormalizesToSpecialToken(text)) return {{0, text.size()}};
  std::vector<ByteRange> ranges;
  const TokenFinder& finder = parts_->special;
  for (auto match = finder.Find(text, 0); match;
       match = finder.Find(text, match->range.begin + 1)) {
    if (!ranges.empty() && match->range.begin < ranges.back().end) {
      ranges.back().end = std::max(ranges.back().end, match->range.end);
    } else {
      ranges.push_back(match->range);
    }
  }
  return ranges;
}

const tokenizer::AddedTokens& Tokenizer::added_tokens() const { return parts_->added; }

const TokenFinder& Tokenizer::special_token_finder() const { return parts_->special; }

const std::vector<std::string>& Tokenizer::notices() const { return parts_->notices; }

int Tokenizer::vocab_size() const { return parts_->num_ids; }

int Tokenizer::max_token_bytes() const { return parts_->max_token_bytes; }

int64_t Tokenizer::memory_bytes() const {
  return sizeof(Parts) + parts_->model.memory_bytes() + parts_->added.memory_bytes() +
         parts_->decoded.memory_bytes() + kPatternBytes;
}

}  // namespace cistern
