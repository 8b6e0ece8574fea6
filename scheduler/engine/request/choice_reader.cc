#include "scheduler/engine/request/choice_reader.h"

#include <cstddef>
#include <utility>

namespace cistern {
namespace {

// A text event takes no more tokens once it has this many bytes.
constexpr size_t kTextEventBytes = 128;

}  // namespace

std::optional<OutputEvent> OutputEvents::Next() {
  text_.clear();
  while (!unread_tokens_.empty()) {
    const TokenId token = unread_tokens_.front();
    unread_tokens_ = unread_tokens_.subspan(1);
    if (unread_tokens_.empty() && unread_finish_ && unread_finish_->stop_token) {
      stream_.AppendStopToken(token, text_);
    } else {
      stream_.Append(token, text_);
    }
    if (text_.size() >= kTextEventBytes) return TextEvent{text_};
  }
  if (unread_finish_) stream_.Flush(text_);
  if (!text_.empty()) return TextEvent{text_};
  if (!unread_finish_) return std::nullopt;
  return FinishEvent{*std::exchange(unread_finish_, std::nullopt), stream_.stop_string()};
}

}  // namespace cistern
