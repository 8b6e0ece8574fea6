#include "scheduler/engine/request/choice_reader.h"

#include <cstddef>
#include <utility>

namespace cistern {
namespace {

// A text event takes no more tokens once it has this many bytes.
constexpr size_t kTextEventBytes = 128;

}  // namespace

struct ChoiceReader::Split {};

ChoiceReader::ChoiceReader(const ValidRequest& request, int /*choice*/)
    : answer_(request.text_rules()) {}

ChoiceReader::ChoiceReader(ChoiceReader&&) noexcept = default;
ChoiceReader& ChoiceReader::operator=(ChoiceReader&&) noexcept = default;
ChoiceReader::~ChoiceReader() = default;

int64_t ChoiceReader::MemoryBytes(const ValidRequest& request) {
  return request.text_rules().stream_bytes();
}

bool ChoiceReader::FindsStopString(TokenId token) {
  std::string unused_text;
  return answer_.Append(token, unused_text);
}

int64_t ReplyRulesBytes(const ValidRequest& /*request*/) { return 0; }

std::optional<OutputEvent> OutputEvents::Next() { return NextOfPlainReply(); }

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

}  // namespace cistern
