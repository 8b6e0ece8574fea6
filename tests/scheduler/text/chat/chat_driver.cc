// Renders chats for test_chat_parity.py: one JSON request a line in, one JSON answer a line out.
#include <iostream>
#include <nlohmann/json.hpp>

#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/chat/template_values.h"

namespace cistern {
namespace {

using Json = nlohmann::ordered_json;

// Converts as the server does, so that the comparison with transformers covers that too.
jinja::Value ToValue(const Json& json) {
  const std::string text = json.dump();
  const JsonValue parsed = JsonValue::Parse(text, jinja::kMaxValueDepth + 1).value();
  return TemplateValueReader(std::ssize(text), "value").ToValue(parsed).value();
}

Chat ReadChat(const Json& request) {
  Chat chat{.template_kwargs = ToValue(request.at("kwargs")).as_dict(),
            .add_generation_prompt = request.at("add_generation_prompt").get<bool>(),
            .continue_final_message = request.at("continue_final_message")};
  for (const Json& fields : request.at("messages")) {
    ChatMessage& message = chat.messages.emplace_back();
    for (const auto& [name, value] : fields.items()) {
      if (name == "role") {
        message.role = value;
      } else if (name == "content" && value.is_string()) {
        message.content = value;
      } else {
        message.other_fields.emplace_back(name, ToValue(value));
      }
    }
  }
  return chat;
}

absl::StatusOr<Json> Answer(const Tokenizer& tokenizer, const Json& request) {
  ChatTemplateOptions options{.allow_special_tokens = request.value("allow_special_tokens", false)};
  if (request.at("template").is_string()) options.override_template = request.at("template");
  ASSIGN_OR_RETURN(const auto chat_template,
                   ChatTemplate::Load(request.at("folder").get<std::string>(), tokenizer, options));
  if (chat_template == nullptr) return Invalid("the model has no template");
  ASSIGN_OR_RETURN(const auto rendered, chat_template->Render(ReadChat(request), 4 * kMiB));

  Json answer{{"text", rendered.text}, {"literal", Json::array()}};
  for (const ByteRange range : rendered.literal)
    answer["literal"].push_back({range.begin, range.end});
  if (request.value("tokenize", false)) {
    ASSIGN_OR_RETURN(answer["tokens"],
                     tokenizer.Encode(rendered.text,
                                      {.add_special_tokens = false, .literal = rendered.literal}));
  }
  return answer;
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  using cistern::Json;
  const auto tokenizer = cistern::Tokenizer::Load(argc == 2 ? argv[1] : "tokenizer.json");
  if (!tokenizer.ok()) {
    std::cerr << tokenizer.status() << '\n';
    return 1;
  }
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<Json> answer = cistern::Answer(**tokenizer, Json::parse(line));
    std::cout << (answer.ok() ? *answer : Json{{"error", cistern::MessageOf(answer.status())}})
              << '\n'
              << std::flush;
  }
}
