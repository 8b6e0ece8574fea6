#include "scheduler/dialects/openai/logprobs.h"

#include <algorithm>
#include <string>

#include "scheduler/dialects/positions.h"

namespace cistern::openai {
namespace {

// These names are the keys of an object, so distinct tokens need distinct names. A token that is
// not whole characters, or is a redundant byte token, is spelled as OpenAI spells bytes. A token
// with no text is named by its id.
std::string TokenName(const ReplyContext& reply, const ReplyOptions& options, TokenId token) {
  const std::string_view bytes = reply.model.tokenizer->TokenBytes(token);
  if (options.tokens_as_ids || bytes.empty()) return fmt::format("token_id:{}", token);
  if (IsValidUtf8(bytes) && !reply.model.tokenizer->IsRedundantByteToken(token))
    return std::string(bytes);
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return name;
}

std::string TokenText(const ReplyContext& reply, const ReplyOptions& options, TokenId token) {
  if (options.tokens_as_ids) return TokenName(reply, options, token);
  return ToValidUtf8(reply.model.tokenizer->TokenBytes(token));
}

// The prompt's positions, if it is echoed, and then the output's.
struct EchoedPositions {
  size_t size() const { return prompt.size() + output.size(); }
  Position operator[](size_t index) const {
    return index < prompt.size() ? prompt[index] : output[index - prompt.size()];
  }

  Positions prompt;
  Positions output;
};

void WriteNamedLogprob(const ReplyContext& reply, const ReplyOptions& options, TokenId token,
                       float logprob) {
  reply.json.Key(TokenName(reply, options, token));
  WriteLogprob(reply.json, logprob);
}

// For each position, the alternatives and the token itself.
ReplyCoroutine WriteTopLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                const EchoedPositions& positions) {
  JsonWriter& json = reply.json;
  json.BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    const Position position = positions[index];
    if (!position.logprob) {
      json.Null();
      continue;
    }
    json.BeginObject();
    for (const TokenLogprob& top : position.top) {
      WriteNamedLogprob(reply, options, top.token, top.logprob);
      if (json.full()) co_yield Progress::kMore;
    }
    if (!position.Rank()) WriteNamedLogprob(reply, options, position.token, *position.logprob);
    json.EndObject();
  }
  json.EndArray();
}

// `sent` is the echoed prompt, or empty if it came as ids.
ReplyCoroutine WriteTextOffsets(const ReplyContext& reply, const EchoedPositions& positions,
                                std::string_view sent, TextCursor& cursor) {
  const Tokenizer& tokenizer = *reply.model.tokenizer;
  const bool skips_special = reply.request().text_rules().options().skip_special_tokens;
  std::string_view unmatched = sent;
  reply.json.BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (reply.json.full()) co_yield Progress::kMore;
    reply.json.Int(cursor.offset());
    const TokenId token = positions[index].token;
    std::string_view bytes = tokenizer.TokenBytes(token);
    const bool in_prompt = index < positions.prompt.size();
    // The tokenizer may have put a space before the prompt, or after a special token in it.
    if (in_prompt && !sent.empty() && bytes.starts_with(' ') && !unmatched.starts_with(' ')) {
      bytes.remove_prefix(1);
    }
    // A special token has no text if the output skips it, or the tokenizer added it to the prompt.
    const bool hidden = in_prompt ? !sent.empty() && !unmatched.starts_with(bytes) : skips_special;
    if (!hidden || !tokenizer.IsSpecial(token)) {
      cursor.Advance(bytes);
      unmatched.remove_prefix(std::min(bytes.size(), unmatched.size()));
    }
    if (index + 1 == positions.prompt.size() && !sent.empty()) cursor.MoveToEndOf(sent);
  }
  reply.json.EndArray();
}

void WriteChatTokenFields(const ReplyContext& reply, const ReplyOptions& options, TokenId token,
                          std::optional<float> logprob) {
  JsonWriter& json = reply.json;
  json.Key("token").String(TokenText(reply, options, token)).Key("logprob");
  WriteLogprob(json, logprob);
  json.Key("bytes").BeginArray();
  for (const char byte : reply.model.tokenizer->TokenBytes(token)) {
    json.Int(static_cast<uint8_t>(byte));
  }
  json.EndArray();
}

void WriteRankedLogprob(const ReplyContext& reply, const ReplyOptions& options, TokenId token,
                        float logprob, std::optional<size_t> rank) {
  JsonWriter& json = reply.json;
  json.Key(std::to_string(token)).BeginObject().Key("logprob");
  WriteLogprob(json, logprob);
  json.Key("rank");
  if (rank) {
    json.Int(static_cast<int64_t>(*rank));
  } else {
    json.Null();
  }
  json.Key("decoded_token").String(TokenText(reply, options, token)).EndObject();
}

}  // namespace

void TextCursor::Advance(std::string_view bytes) {
  std::string text;
  utf8_.Append(bytes, text);
  offset_ += CountCharacters(text);
}

void TextCursor::MoveToEndOf(std::string_view text) {
  utf8_ = {};
  offset_ = CountCharacters(text);
}

ReplyCoroutine WriteCompletionLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                       int choice, std::optional<std::string_view> echo,
                                       const ChoiceOutput& output, TextCursor& cursor) {
  JsonWriter& json = reply.json;
  EchoedPositions positions{.output = Positions::OfOutput(reply, output)};
  if (echo) {
    const int num_top = reply.request().sampling().num_top_logprobs;
    positions.prompt = Positions::OfPrompt(reply, choice, 0, num_top);
  }
  json.BeginObject().Key("tokens").BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    json.String(TokenName(reply, options, positions[index].token));
  }
  json.EndArray().Key("token_logprobs").BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    WriteLogprob(json, positions[index].logprob);
  }
  json.EndArray().Key("top_logprobs");
  co_yield WriteTopLogprobs(reply, options, positions);
  json.Key("text_offset");
  co_yield WriteTextOffsets(reply, positions, echo.value_or(""), cursor);
  json.EndObject();
}

ReplyCoroutine WriteChatLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                 const ChoiceOutput& output) {
  JsonWriter& json = reply.json;
  const Positions positions = Positions::OfOutput(reply, output);
  json.BeginObject().Key("content").BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    const Position position = positions[index];
    json.BeginObject();
    WriteChatTokenFields(reply, options, position.token, position.logprob);
    json.Key("top_logprobs").BeginArray();
    for (const TokenLogprob& top : position.top) {
      if (json.full()) co_yield Progress::kMore;
      json.BeginObject();
      WriteChatTokenFields(reply, options, top.token, top.logprob);
      json.EndObject();
    }
    json.EndArray().EndObject();
  }
  json.EndArray().EndObject();
}

ReplyCoroutine WritePromptLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                   int choice) {
  JsonWriter& json = reply.json;
  const Positions positions = Positions::OfPrompt(reply, choice, 0, *options.prompt_logprobs);
  json.BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    const Position position = positions[index];
    if (!position.logprob) {
      json.Null();
      continue;
    }
    // Clients take the first entry to be the prompt's own token.
    json.BeginObject();
    WriteRankedLogprob(reply, options, position.token, *position.logprob, position.Rank());
    for (size_t rank = 1; rank <= position.top.size(); ++rank) {
      if (json.full()) co_yield Progress::kMore;
      const TokenLogprob& top = position.top[rank - 1];
      if (top.token != position.token)
        WriteRankedLogprob(reply, options, top.token, top.logprob, rank);
    }
    json.EndObject();
  }
  json.EndArray();
}

}  // namespace cistern::openai
