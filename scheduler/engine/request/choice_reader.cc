#include "scheduler/engine/request/choice_reader.h"

#include <openssl/sha.h>

#include <array>
#include <cstddef>
#include <utility>

#include "scheduler/text/reply/reply_parser.h"

namespace cistern {
namespace {

// An event takes no more tokens once it has this many bytes.
constexpr size_t kTextEventBytes = 128;

// What a choice's call ids are made from, so that every reader gives the same ones. The prompt's
// size tells apart the turns of a client that sends one request id for them all.
std::string CallIdSeedOf(const ValidRequest& request, int choice) {
  return fmt::format("{}:{}:{}", choice, request.TaskOf(choice).prompt.size(), request.id());
}

// In a form that the model's template takes back.
std::string CallIdOf(std::string_view seed, int index, const CallSyntax& syntax) {
  constexpr std::string_view kAlphabet =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  const std::string name = fmt::format("{}:{}", index, seed);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash;
  SHA256(reinterpret_cast<const unsigned char*>(name.data()), name.size(), hash.data());
  std::string id = syntax.has_short_ids ? "" : "call_";
  for (const unsigned char byte : std::span(hash).first(syntax.has_short_ids ? 9 : 24)) {
    id += kAlphabet[byte % kAlphabet.size()];
  }
  return id;
}

size_t CountBytes(const ReplyParts& parts) {
  size_t count = 0;
  for (const ReplyPart& part : parts) count += sizeof(part) + part.text.size();
  return count;
}

}  // namespace

// What reads a reply that may have reasoning or calls.
struct ChoiceReader::Split {
  Split(const ValidRequest& request, int choice)
      : call_id_seed(CallIdSeedOf(request, choice)),
        rules(*request.reply_rules()),
        includes_stop(request.text_rules().options().include_stop),
        parser(rules, request.text_rules()) {}

  OutputEvent EventOf(const ReplyPart& part) {
    switch (part.kind) {
      case ReplyPart::Kind::kReasoning:
        return ReasoningEvent{part.text};
      case ReplyPart::Kind::kAnswer:
        return TextEvent{part.text};
      case ReplyPart::Kind::kCall:
        call_id = CallIdOf(call_id_seed, num_calls, *rules.calls);
        return ToolCallEvent{num_calls++, call_id, part.text};
      case ReplyPart::Kind::kArguments:
        break;
    }
    return ToolArgumentsEvent{num_calls - 1, part.text};
  }

  FinishEvent EventOf(Finish finish) const {
    // White space is held back from the search, so a stop string may be found only at the end.
    if (parser.stop_string() && finish.reason != FinishReason::kAbort) {
      finish.reason = FinishReason::kStop;
      finish.stop_token.reset();
    }
    if (finish.reason == FinishReason::kStop && parser.has_whole_calls()) {
      finish.reason = FinishReason::kToolCalls;
    }
    return {finish, parser.stop_string(), parser.num_reasoning_tokens()};
  }

  std::string call_id_seed;
  const ReplyRules& rules;
  bool includes_stop;
  ReplyParser parser;
  ReplyParts parts;
  size_t num_parts_read = 0;
  int num_calls = 0;
  std::string call_id;
};

ChoiceReader::ChoiceReader(const ValidRequest& request, int choice)
    : answer_(request.text_rules()),
      split_(request.reply_rules() != nullptr ? std::make_unique<Split>(request, choice) : nullptr),
      has_constraint_(request.has_constraint()) {}

ChoiceReader::ChoiceReader(ChoiceReader&&) noexcept = default;
ChoiceReader& ChoiceReader::operator=(ChoiceReader&&) noexcept = default;
ChoiceReader::~ChoiceReader() = default;

int64_t ChoiceReader::MemoryBytes(const ValidRequest& request) {
  const int64_t bytes =
      request.text_rules().stream_bytes() + int64_t{sizeof(ChoiceReader) - sizeof(TextStream)};
  if (request.reply_rules() == nullptr) return bytes;
  return bytes + static_cast<int64_t>(sizeof(Split) + request.id().size() + 4 * kTextEventBytes) +
         ReplyParser::MemoryBytes(*request.reply_rules(), request.text_rules());
}

bool ChoiceReader::FindsStopString(TokenId token) {
  if (split_ == nullptr) {
    std::string unused_text;
    return answer_.Append(token, unused_text);
  }
  split_->parts.clear();
  split_->parser.Append(token, split_->parts);
  return split_->parser.stop_string().has_value();
}

int64_t ReplyRulesBytes(const ValidRequest& request) {
  return request.reply_rules() != nullptr ? request.reply_rules()->memory_bytes() : 0;
}

std::optional<OutputEvent> OutputEvents::Next() {
  std::optional<OutputEvent> event =
      reader_.split_ == nullptr ? NextOfPlainReply() : NextOfSplitReply();
  // What comes before a stop string need not meet the constraint, so it must not pass for whole.
  auto* finish = event ? std::get_if<FinishEvent>(&*event) : nullptr;
  if (finish != nullptr && finish->stop_string && reader_.has_constraint_) {
    finish->reason = FinishReason::kLength;
  }
  return event;
}

std::optional<OutputEvent> OutputEvents::NextOfPlainReply() {
  TextStream& stream = reader_.answer_;
  text_.clear();
  while (!unread_tokens_.empty()) {
    const TokenId token = unread_tokens_.front();
    unread_tokens_ = unread_tokens_.subspan(1);
    if (unread_tokens_.empty() && unread_finish_ && unread_finish_->stop_token) {
      stream.AppendStopToken(token, text_);
    } else {
      stream.Append(token, text_);
    }
    if (text_.size() >= kTextEventBytes) return TextEvent{text_};
  }
  if (unread_finish_) stream.Flush(text_);
  if (!text_.empty()) return TextEvent{text_};
  if (!unread_finish_) return std::nullopt;
  return FinishEvent{*std::exchange(unread_finish_, std::nullopt), stream.stop_string()};
}

std::optional<OutputEvent> OutputEvents::NextOfSplitReply() {
  ChoiceReader::Split& split = *reader_.split_;
  ReplyParts& parts = split.parts;
  if (split.num_parts_read == parts.size()) {
    parts.clear();
    split.num_parts_read = 0;
    while (!unread_tokens_.empty() && CountBytes(parts) < kTextEventBytes) {
      const TokenId token = unread_tokens_.front();
      unread_tokens_ = unread_tokens_.subspan(1);
      const bool is_stop = unread_tokens_.empty() && unread_finish_ && unread_finish_->stop_token;
      if (!is_stop || split.includes_stop) split.parser.Append(token, parts);
    }
    if (parts.empty() && unread_finish_) split.parser.Flush(parts);
  }
  if (!parts.empty()) return split.EventOf(parts[split.num_parts_read++]);
  if (!unread_finish_) return std::nullopt;
  return split.EventOf(*std::exchange(unread_finish_, std::nullopt));
}

}  // namespace cistern
