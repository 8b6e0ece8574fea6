// Finds out what a template does with a chat, by rendering stand-ins: chats whose texts are short
// tags that can be found again in the prompt.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/text/chat/chat_template.h"

namespace cistern {

// A tag has only digits, so that changing case, escaping and trimming leave it as it is.
std::string TagOf(size_t number);

// The same chat, with a tag for each message's text and for each tool call's name.
Chat StandInFor(const Chat& chat);

// How many tags that takes. They are numbered from 0.
size_t NumTags(const Chat& chat);

// The most heap that StandInFor takes.
int64_t StandInBytes(const Chat& chat);

// The size of all its tags. Each may be longer than the text that it replaces.
int64_t TagBytes(const Chat& chat);

// Given the prompt for StandInFor(chat), refuses the chat if the template leaves out a message
// or, with `check_calls`, a tool call. The text beside a call may be left out: many models' formats
// have no place for it. An error counts the `num_joined` messages that are now part of the first.
absl::Status CheckNothingIsLeftOut(const Chat& chat, std::string_view stand_in_prompt,
                                   bool check_calls, size_t num_joined);

// Renders a small stand-in, whose message number i says TagOf(i). Empty if the template refuses it.
std::string RenderRoles(const ChatTemplate& chat_template,
                        std::initializer_list<std::string_view> roles);

// Whether the template takes a user's message, and writes neither its text nor that of a message
// with one of `other_roles`.
bool WritesNoText(const ChatTemplate& chat_template, const std::set<std::string>& other_roles);

// Whether the template writes this field of an assistant's last message.
bool WritesField(const ChatTemplate& chat_template, const char* name);

// Whether a prompt for a stand-in has TagOf(number).
bool HasTag(std::string_view prompt, size_t number);

// How a template wants an assistant's message that calls a tool.
struct CallForm {
  bool arguments_as_text = false;  // JSON text, and not an object.
  bool null_content = false;       // `none`, and not "", if there is no text.
};

// A chat with a call and its result. The call's name is TagOf(0), its one argument is TagOf(1), and
// the result is TagOf(2). Mistral's templates want an id of nine characters.
Chat ChatWithCall(CallForm form, const char* id = "a12345678");

// As RenderRoles, for that chat.
std::string RenderCall(const ChatTemplate& chat_template, CallForm form);

CallForm FindCallForm(const ChatTemplate& chat_template);

// Whether the template writes a call's arguments and not its name, so that no tag shows the call.
bool WritesCallsWithoutNames(const ChatTemplate& chat_template, CallForm form);

}  // namespace cistern
