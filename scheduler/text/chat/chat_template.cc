#include "scheduler/text/chat/chat_template.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "scheduler/text/chat/chat_config.h"
#include "scheduler/text/chat/chat_markers.h"
#include "scheduler/text/jinja/text.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::Kind;
using jinja::Value;

// To continue a message, transformers appends this to it and cuts the prompt where it comes out.
// Whether the space survives shows whether the template trims messages.
constexpr std::string_view kContinuationTag = "CONTINUE_FINAL_MESSAGE_TAG ";

absl::StatusOr<std::unique_ptr<jinja::Template>> Parse(const ChatConfig::Source& source) {
  auto parsed = jinja::Template::Parse(source.text);
  if (!parsed.ok()) return WithContext(parsed.status(), source.origin);
  return parsed;
}

// False if a template could not write one of them, because its text encodes as something else.
bool NameTurnTokens(const Tokenizer& tokenizer, ChatConfig& config) {
  for (const auto& [name, token] : config.turn_tokens) {
    const std::string_view text = tokenizer.TokenBytes(token);
    const auto encoded = tokenizer.Encode(text, {.add_special_tokens = false});
    if (!encoded.ok() || *encoded != std::vector{token}) return false;
    config.named_tokens[name] = text;
  }
  return true;
}

const Value* FindGiven(const Dict& dict, std::string_view key) {
  const Value* found = jinja::Find(dict, key);
  return found == nullptr || found->is(Kind::kNone) ? nullptr : found;
}

// Turns messages into the dicts that transformers gives to a template.
class MessageConverter {
 public:
  MessageConverter(const Tokenizer& tokenizer, const RenderOptions& options)
      : tokenizer_(tokenizer), options_(options) {}

  // The most that Convert allocates, with the message's slot in a list. Text is moved, not copied.
  int64_t BytesFor(const ChatMessage& message) const {
    constexpr int64_t kObjectBytes = 336;  // The dict, the role and the content.
    return kObjectBytes +
           static_cast<int64_t>(sizeof(Value) + MaxEntries(message) * sizeof(Dict::value_type) +
                                CountOwnMarkers(message) * sizeof(jinja::Span));
  }

  Value Convert(ChatMessage message) const {
    const Dict& others = message.other_fields;
    Dict fields;
    fields.reserve(MaxEntries(message));
    // Templates know reasoning by two names, and clients by three.
    const Value* reasoning = FindGiven(others, "reasoning_content");
    const Value* thinking = FindGiven(others, "thinking");
    const Value* given = reasoning != nullptr ? reasoning : thinking;
    if (given == nullptr) given = FindGiven(others, "reasoning");

    if (given != nullptr) fields.emplace_back(thinking_, thinking != nullptr ? *thinking : *given);
    const bool has_content = message.content.has_value();
    Value content = has_content ? TakeContent(message) : Value();
    fields.emplace_back(role_, RoleValue(std::move(message.role)));
    if (has_content || options_.null_content) fields.emplace_back(content_, std::move(content));
    for (const auto& [name, value] : others) {
      if (!value.is(Kind::kNone) && &value != thinking) fields.emplace_back(name, value);
    }
    if (given != nullptr && reasoning == nullptr) fields.emplace_back(reasoning_content_, *given);
    return fields;
  }

 private:
  static size_t MaxEntries(const ChatMessage& message) {
    return message.other_fields.empty() ? 2 : message.other_fields.size() + 4;
  }

  size_t CountOwnMarkers(const ChatMessage& message) const {
    size_t count = 0;
    if (options_.markers != nullptr)
      options_.markers->ForEachOwn(message, [&](ByteRange) { ++count; });
    return count;
  }

  Value TakeContent(ChatMessage& message) const {
    std::vector<jinja::Span> own;
    if (const size_t count = CountOwnMarkers(message); count > 0) {
      own.reserve(count);
      options_.markers->ForEachOwn(message, [&](ByteRange range) {
        own.push_back({static_cast<uint32_t>(range.begin), static_cast<uint32_t>(range.end)});
      });
    }
    return jinja::PartlyAuthored(std::move(message.content).value_or(""), std::move(own));
  }

  // Some templates build a marker around the role, so a role that is a plain word counts as
  // written by the template.
  Value RoleValue(std::string role) const {
    constexpr size_t kMaxWordBytes = 64;
    const auto in_word = [](char byte) { return absl::ascii_isalnum(byte) || byte == '_'; };
    const bool is_word = role.size() <= kMaxWordBytes && std::ranges::all_of(role, in_word);
    if (is_word && tokenizer_.FindSpecialTokens(role).empty())
      return jinja::Authored(std::move(role));
    return role;
  }

  const Tokenizer& tokenizer_;
  const RenderOptions& options_;
  const Value role_ = "role";
  const Value content_ = "content";
  const Value thinking_ = "thinking";
  const Value reasoning_content_ = "reasoning_content";
};

absl::Status Validate(const Chat& chat) {
  if (chat.messages.empty()) return Invalid("a chat needs at least one message");
  if (jinja::Find(chat.template_kwargs, "messages") != nullptr) {
    return Invalid("chat_template_kwargs cannot replace 'messages'");
  }
  if (!chat.continue_final_message) return absl::OkStatus();
  if (chat.opens_reply()) {
    return Invalid("continue_final_message needs add_generation_prompt to be false");
  }
  if (!chat.messages.back().content) {
    return Invalid("continue_final_message needs content in the final message");
  }
  return absl::OkStatus();
}

// What is left for the template once the chat has been turned into its variables.
absl::StatusOr<jinja::Limits> LimitsFor(const Chat& chat, const MessageConverter& converter,
                                        int64_t max_bytes, const RenderOptions& options) {
  // This covers the named tokens, the evaluator itself and an error's message.
  int64_t input_bytes = 64 * kKiB + options.held_bytes;
  input_bytes += std::ssize(chat.template_kwargs) * static_cast<int64_t>(sizeof(Dict::value_type));
  for (const ChatMessage& message : chat.messages) input_bytes += converter.BytesFor(message);
  int64_t max_text_bytes = max_bytes + options.extra_bytes;
  if (chat.continue_final_message) {
    input_bytes += std::ssize(*chat.messages.back().content);
    max_text_bytes += kKiB;  // For the tag and the end of the turn, which are cut off.
  }
  const int64_t live_bytes = ChatTemplate::WorkingBytes(max_bytes) - input_bytes;
  if (live_bytes <= 0) return ChatTemplate::TooManyMessages(chat, max_bytes);
  return jinja::Limits{.max_text_bytes = max_text_bytes,
                       .max_live_bytes = live_bytes,
                       .max_steps = 4'000'000 + 4 * max_bytes};
}

void TagForContinuation(std::string& content) {
  std::string tagged;  // Appending in place could double the capacity.
  tagged.reserve(content.size() + kContinuationTag.size());
  tagged.append(content).append(kContinuationTag);
  content = std::move(tagged);
}

absl::Status CutAtTag(const Value& final_message, jinja::Template::Output& output) {
  std::string_view content = jinja::Find(final_message.as_dict(), "content")->as_string();
  content.remove_suffix(kContinuationTag.size());
  content = jinja::WithoutLeadingSpace(jinja::WithoutTrailingSpace(content));
  const std::string_view text = output.text;
  size_t end = text.rfind(jinja::WithoutTrailingSpace(kContinuationTag));
  if (end == std::string_view::npos || jinja::FindText(text, content) == std::string_view::npos) {
    return Invalid("cannot continue the final message: the chat template changes or drops it");
  }
  if (!text.substr(end).starts_with(kContinuationTag)) {
    end = jinja::WithoutTrailingSpace(text.substr(0, end)).size();
  }
  output.text.resize(end);
  std::erase_if(output.foreign, [end](ByteRange range) { return range.begin >= end; });
  if (!output.foreign.empty()) output.foreign.back().end = std::min(output.foreign.back().end, end);
  return absl::OkStatus();
}

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, bool allow_special_tokens)
    : tokenizer_(tokenizer), allow_special_tokens_(allow_special_tokens) {}

ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(
    const std::filesystem::path& model_dir, const Tokenizer& tokenizer,
    const ChatTemplateOptions& options) {
  ASSIGN_OR_RETURN(ChatConfig config, ReadChatConfig(model_dir, options.override_template));
  if (!config.default_template || !NameTurnTokens(tokenizer, config)) return nullptr;
  std::unique_ptr<ChatTemplate> loaded(new ChatTemplate(tokenizer, options.allow_special_tokens));
  ASSIGN_OR_RETURN(loaded->template_, Parse(*config.default_template));
  if (config.tool_template) {
    ASSIGN_OR_RETURN(loaded->tool_template_, Parse(*config.tool_template));
    loaded->tool_source_ = std::move(config.tool_template->text);
  }
  loaded->source_ = std::move(config.default_template->text);
  loaded->named_tokens_ = std::move(config.named_tokens);
  return loaded;
}

std::unique_ptr<ChatTemplate> ChatTemplate::WithPrelude(std::string_view prelude) const {
  std::unique_ptr<ChatTemplate> copy(new ChatTemplate(tokenizer_, allow_special_tokens_));
  copy->source_ = source_;
  copy->tool_source_ = tool_source_;
  copy->named_tokens_ = named_tokens_;
  copy->template_ = jinja::Template::Parse(source_, prelude).value();
  if (tool_template_) copy->tool_template_ = jinja::Template::Parse(tool_source_, prelude).value();
  return copy;
}

absl::Status ChatTemplate::TooManyMessages(const Chat& chat, int64_t max_bytes) {
  return absl::OutOfRangeError(fmt::format(
      "the chat is too large to render: its {} messages pass the limit of {} bytes of memory. "
      "Join short messages, or raise --max-request-bytes",
      chat.messages.size(), WorkingBytes(max_bytes)));
}

jinja::Template::Words ChatTemplate::Words() const {
  jinja::Template::Words words;
  template_->AddWordsTo(words);
  if (tool_template_ != nullptr) tool_template_->AddWordsTo(words);
  for (const auto& [name, token] : named_tokens_) {
    if (words.variables.contains(name)) words.literals.insert(token);
  }
  return words;
}

absl::StatusOr<ChatTemplate::Rendered> ChatTemplate::Render(Chat chat, int64_t max_bytes,
                                                            const RenderOptions& options) const {
  max_bytes = std::min(max_bytes, kGiB);
  RETURN_IF_ERROR(Validate(chat));
  const MessageConverter converter(tokenizer_, options);
  ASSIGN_OR_RETURN(const jinja::Limits limits, LimitsFor(chat, converter, max_bytes, options));
  if (chat.continue_final_message) TagForContinuation(*chat.messages.back().content);

  jinja::List messages;
  messages.reserve(chat.messages.size());
  for (ChatMessage& message : chat.messages)
    messages.push_back(converter.Convert(std::move(message)));
  const Value final_message = messages.back();

  // The client's variables come before the defaults, and so win.
  Dict variables;
  variables.reserve(chat.template_kwargs.size() + named_tokens_.size() + 4);
  variables.emplace_back("messages", std::move(messages));
  variables.insert(variables.end(), chat.template_kwargs.begin(), chat.template_kwargs.end());
  variables.emplace_back("add_generation_prompt", chat.opens_reply());
  variables.emplace_back("tools", Value());
  variables.emplace_back("documents", Value());
  for (const auto& [name, token] : named_tokens_)
    variables.emplace_back(name, jinja::Authored(token));

  const bool for_tools = tool_template_ != nullptr && FindGiven(variables, "tools") != nullptr;
  auto rendered = (for_tools ? tool_template_ : template_)->Render(variables, limits);
  // If the messages left less memory than the output alone may need, the error blames them.
  if (absl::IsOutOfRange(rendered.status()) && limits.max_live_bytes < 2 * max_bytes) {
    return TooManyMessages(chat, max_bytes);
  }
  ASSIGN_OR_RETURN(jinja::Template::Output output, std::move(rendered));
  if (chat.continue_final_message) RETURN_IF_ERROR(CutAtTag(final_message, output));
  if (std::ssize(output.text) > max_bytes + options.extra_bytes) {
    return absl::OutOfRangeError(fmt::format("the rendered text is over {} bytes", max_bytes));
  }
  if (allow_special_tokens_) output.foreign.clear();
  return Rendered{std::move(output.text), std::move(output.foreign)};
}

std::optional<TokenId> ChatTemplate::FindEndOfTurn() const {
  constexpr std::string_view kReply = "The reply ends here.";
  const absl::StatusOr<Rendered> rendered =
      Render({.messages = {{"user", "Hello."}, {"assistant", std::string(kReply)}},
              .add_generation_prompt = false},
             kMiB);
  const size_t reply = rendered.ok() ? rendered->text.rfind(kReply) : std::string::npos;
  if (reply == std::string::npos) return std::nullopt;
  const std::string_view closing =
      jinja::WithoutLeadingSpace(std::string_view(rendered->text).substr(reply + kReply.size()));
  const auto tokens = tokenizer_.Encode(closing, {.add_special_tokens = false});
  if (!tokens.ok() || tokens->empty() || !tokenizer_.IsSpecial(tokens->front()))
    return std::nullopt;
  return tokens->front();
}

}  // namespace cistern
