// Encodes the chats in HTTP bodies for test_tool_prompts.py, as the server does. Each line in is a
// template with some bodies, and each line out has the tokens or the error for each body.
#include <iostream>
#include <nlohmann/json.hpp>

#include "scheduler/dialects/tokenizer_request.h"
#include "scheduler/text/chat/chat_encoder.h"
#include "scheduler/text/reply/reply_format.h"

namespace cistern {
namespace {

using Json = nlohmann::ordered_json;

absl::StatusOr<std::vector<TokenId>> Encode(const ChatEncoder& encoder, const std::string& body) {
  ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(body));
  ASSIGN_OR_RETURN(TokenizeRequest request, ParseTokenize(json, "model", false));
  return encoder.Encode(std::get<Chat>(std::move(request.prompt)),
                        {.max_bytes = 128 * kKiB, .max_tokens = 128 * kKiB});
}

Json Answer(const char* folder, const Tokenizer& tokenizer, const Json& request) {
  const ChatTemplateOptions options{.override_template = request.at("template").get<std::string>()};
  const auto chat_template = ChatTemplate::Load(folder, tokenizer, options).value();
  const ToolPrompt tool_prompt =
      ReplyFormat::Find(*chat_template, tokenizer, options).value()->tool_prompt();
  const ChatEncoder encoder(*chat_template, tokenizer, /*is_override=*/false, tool_prompt);

  Json answer{{"template_lists_tools", tool_prompt == ToolPrompt::kTemplate}};
  for (const Json& body : request.at("bodies")) {
    const auto tokens = Encode(encoder, body.dump());
    answer["prompts"].push_back(tokens.ok() ? Json(*tokens) : Json(MessageOf(tokens.status())));
  }
  return answer;
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  const char* folder = argc == 2 ? argv[1] : ".";
  const auto tokenizer = cistern::Tokenizer::LoadFolder(folder).value();
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << cistern::Answer(folder, *tokenizer, cistern::Json::parse(line)) << '\n'
              << std::flush;
  }
}
