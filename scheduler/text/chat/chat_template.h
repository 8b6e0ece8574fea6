#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"
#include "common/units.h"
#include "scheduler/text/chat/chat.h"
#include "scheduler/text/jinja/template.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

class ChatMarkers;

struct ChatTemplateOptions {
  std::optional<std::string> override_template;  // A file's path, or the template itself.
  bool allow_special_tokens = false;             // Let a client's text hold markers.

  // How the model writes calls and reasoning. "auto" finds that from the template.
  std::string tool_call_parser = "auto";
  std::string reasoning_parser = "auto";
};

struct RenderOptions {
  int64_t held_bytes = 0;     // How much of WorkingBytes the caller is already using.
  int64_t extra_bytes = 0;    // The text may pass `max_bytes` by this much. WorkingBytes stays.
  bool null_content = false;  // A message with no content gets `content: none`.

  // Says which markers in a message count as the template's own writing. May be null.
  const ChatMarkers* markers = nullptr;
};

// Turns a chat into a prompt, byte for byte as transformers' `apply_chat_template` does.
// Immutable and thread-safe.
class ChatTemplate {
 public:
  struct Rendered {
    std::string text;

    // Where the text is the client's, in order. No special token may be matched there.
    std::vector<ByteRange> literal;
  };

  // Null if the model has no template. An error in it is named here, with its line.
  // The tokenizer must outlive the result.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const std::filesystem::path& model_dir,
                                                            const Tokenizer& tokenizer,
                                                            const ChatTemplateOptions& options);

  // The most heap that Render holds at once, with its result and without the chat that it is given.
  static constexpr int64_t WorkingBytes(int64_t max_bytes) { return (4 * max_bytes) + (2 * kMiB); }

  ~ChatTemplate();

  // INVALID_ARGUMENT, with the template's message, if it raises or cannot be evaluated on this
  // chat. OUT_OF_RANGE if the text would be over `max_bytes`, or takes too much work or memory to
  // make.
  absl::StatusOr<Rendered> Render(Chat chat, int64_t max_bytes,
                                  const RenderOptions& options = {}) const;

  // The same template, with more Jinja that runs before it and may set its variables. The prelude
  // is ours, and must be valid.
  std::unique_ptr<ChatTemplate> WithPrelude(std::string_view prelude) const;

  // The error for a chat whose messages alone would take more than WorkingBytes.
  static absl::Status TooManyMessages(const Chat& chat, int64_t max_bytes);

  // The template's variables and string literals. Named tokens that it reads count as literals.
  jinja::Template::Words Words() const;

  // The special token that the template closes an assistant's turn with, if there is one.
  std::optional<TokenId> FindEndOfTurn() const;

  const std::string& source() const { return source_; }

 private:
  ChatTemplate(const Tokenizer& tokenizer, bool allow_special_tokens);

  const Tokenizer& tokenizer_;
  bool allow_special_tokens_;
  std::string source_;
  std::string tool_source_;
  std::map<std::string, std::string> named_tokens_;
  std::unique_ptr<const jinja::Template> template_;
  std::unique_ptr<const jinja::Template> tool_template_;  // Null for most models.
};

}  // namespace cistern
