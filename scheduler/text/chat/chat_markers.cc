#include "scheduler/text/chat/chat_markers.h"

#include <string>
#include <string_view>
#include <utility>

#include "common/utf8.h"
#include "scheduler/text/tokenizer/unicode.h"

namespace cistern {
namespace {

using tokenizer::AddedToken;
using tokenizer::TokenFinder;

// Gemma's runs of white space are added tokens too, and must be encoded as usual in any text.
bool CouldBeMarker(const AddedToken& token) {
  return !token.special && IsValidUtf8(token.bytes) &&
         !tokenizer::TrimLeadingWhitespace(token.bytes).empty();
}

// A word or a single character. In a template's prose, such a token is not a marker.
bool IsOrdinaryText(const AddedToken& token) {
  int num_characters = 0;
  bool only_words = true;
  for (std::string_view rest = token.bytes; !rest.empty(); ++num_characters) {
    const char32_t character = PopFirstCharacter(rest);
    only_words &= tokenizer::IsWordCharacter(character) || tokenizer::IsWhitespace(character);
  }
  return only_words || num_characters == 1;
}

void AddMatches(const TokenFinder& finder, std::string_view text, std::set<TokenId>& tokens) {
  for (auto match = finder.Find(text, 0); match; match = finder.Find(text, match->range.end)) {
    tokens.insert(match->token->id);
  }
}

// What a prompt from RenderRoles has between the texts of this message and the next.
std::string_view After(size_t message, std::string_view prompt) {
  const std::string tag = TagOf(message);
  const size_t begin = prompt.find(tag);
  const size_t end = prompt.find(TagOf(message + 1), begin);
  if (end == std::string_view::npos) return {};
  return prompt.substr(begin + tag.size(), end - begin - tag.size());
}

}  // namespace

ChatMarkers ChatMarkers::Find(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                              CallForm call_form, const ChatMarkers* plain) {
  const tokenizer::AddedTokens& added = tokenizer.added_tokens();
  const TokenFinder between_turns = added.FinderFor(&AddedToken::content, CouldBeMarker);
  const TokenFinder anywhere = added.FinderFor(&AddedToken::content, [](const AddedToken& token) {
    return CouldBeMarker(token) && !IsOrdinaryText(token);
  });

  std::set<TokenId> all;
  std::set<TokenId> before_reply;
  std::set<TokenId> before_others;
  if (plain != nullptr) before_others = plain->before_others_;
  for (const std::string& literal : chat_template.Words().literals)
    AddMatches(anywhere, literal, all);

  // Prompts show the markers that a template builds from pieces, and where each one stands.
  AddMatches(anywhere, RenderCall(chat_template, call_form), all);
  const std::string with_system = RenderRoles(chat_template, {"system", "user"});
  AddMatches(anywhere, with_system, all);
  AddMatches(between_turns, After(0, with_system), before_others);
  for (const std::string_view role : {"user", "tool", "system", "developer"}) {
    const std::string prompt = RenderRoles(chat_template, {"user", "assistant", role});
    AddMatches(anywhere, prompt, all);
    if (role == "user") AddMatches(between_turns, After(0, prompt), before_reply);
    AddMatches(between_turns, After(1, prompt), before_others);
  }
  all.insert(before_reply.begin(), before_reply.end());
  all.insert(before_others.begin(), before_others.end());

  ChatMarkers markers(tokenizer::MarkerSet{added, all});
  markers.before_reply_ = std::move(before_reply);
  markers.before_others_ = std::move(before_others);
  return markers;
}

void ChatMarkers::ForEachOwn(const ChatMessage& message,
                             absl::FunctionRef<void(ByteRange)> visit) const {
  const bool is_assistant = message.role == "assistant";
  const bool is_system = message.role == "system" || message.role == "developer";
  if (!message.content || (!is_assistant && !is_system)) return;
  const TokenFinder& finder = all_.as_written();
  const std::string_view text = *message.content;
  for (auto match = finder.Find(text, 0); match; match = finder.Find(text, match->range.end)) {
    const TokenId token = match->token->id;
    if (before_others_.contains(token) || (is_system && before_reply_.contains(token))) continue;
    visit(match->range);
  }
}

}  // namespace cistern
