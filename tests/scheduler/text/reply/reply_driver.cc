// Plans and reads replies for test_reply_formats.py: one JSON request a line in, one JSON answer a
// line out. Its arguments are a folder with a tokenizer, and the grammar process's program.
#include <iostream>
#include <nlohmann/json.hpp>

#include "scheduler/text/reply/reply_format.h"
#include "scheduler/text/reply/reply_plan.h"
#include "tests/grammar/grammar_client.h"
#include "tests/scheduler/text/reply/read_reply.h"

namespace cistern {
namespace {

using Json = nlohmann::ordered_json;

class Driver {
 public:
  Driver(const char* folder, const char* program)
      : folder_(folder),
        tokenizer_(Tokenizer::LoadFolder(folder).value()),
        text_rules_(*tokenizer_, {}),
        grammars_(*tokenizer_,
                  {.vocab_size = tokenizer_->vocab_size(),
                   .memory_bytes = DefaultGrammarProcessBytes(tokenizer_->vocab_size()),
                   .program = program}) {}

  absl::StatusOr<Json> Answer(const Json& request) {
    const ChatTemplateOptions options{.override_template = request.at("template")};
    ASSIGN_OR_RETURN(const auto chat_template, ChatTemplate::Load(folder_, *tokenizer_, options));
    ASSIGN_OR_RETURN(const auto format, ReplyFormat::Find(*chat_template, *tokenizer_, options));
    Json answer{{"format", format->calls()->names[0]},
                {"is_fallback", format->tool_prompt() == ToolPrompt::kHermesText}};
    if (!request.contains("reply")) return answer;

    const std::vector<TokenId> prompt = Encode(request.value("prompt", ""));
    ReplyWishes wishes = WishesOf(request);
    wishes.format = format.get();
    wishes.prompt = prompt;
    ASSIGN_OR_RETURN(const ReplyPlan plan, PlanReply(std::move(wishes)));
    const std::string reply = request.at("reply");
    if (plan.rules != nullptr && request.value("read", true)) {
      ASSIGN_OR_RETURN(answer["parts"], ReadAtEveryCut(*plan.rules, reply));
    }
    if (plan.grammar != nullptr) {
      ASSIGN_OR_RETURN(answer["is_allowed"], Allows(*plan.grammar, Encode(reply)));
    }
    return answer;
  }

 private:
  static ReplyWishes WishesOf(const Json& request) {
    const std::map<std::string, ToolChoice> choices = {{"auto", ToolChoice::kAuto},
                                                       {"none", ToolChoice::kNone},
                                                       {"required", ToolChoice::kRequired}};
    const std::string choice = request.value("tool_choice", "auto");
    ReplyWishes wishes{
        .tool_use = {.choice = choices.contains(choice) ? choices.at(choice) : ToolChoice::kNamed,
                     .chosen_name = choice,
                     .parallel = request.value("parallel", true)}};
    for (const Json& tool : request.value("tools", Json::array())) {
      const Json& function = tool.at("function");
      const Json& schema = function.at("parameters");
      wishes.tool_use.tools.push_back(
          {.name = function.at("name"), .parameters = schema.dump(), .field = "tools"});
    }
    if (request.contains("regex")) {
      wishes.constraint = {Constraint::Kind::kRegex, "regex", request.at("regex")};
    }
    if (request.contains("choices")) {
      wishes.constraint = {Constraint::Kind::kChoice, "choice", "", request.at("choices")};
    }
    if (request.contains("budget")) wishes.thinking_token_budget = request.at("budget");
    return wishes;
  }

  std::vector<TokenId> Encode(std::string_view text) const {
    return tokenizer_->Encode(text, {.add_special_tokens = false}).value();
  }

  absl::StatusOr<Json> ReadAtEveryCut(const ReplyRules& rules, std::string_view reply) const {
    const ReplyRead whole = ReadReply(rules, text_rules_, Encode(reply));
    for (size_t cut = 1; cut < reply.size(); ++cut) {
      if (IsContinuationByte(reply[cut])) continue;
      std::vector<TokenId> tokens = Encode(reply.substr(0, cut));
      std::ranges::copy(Encode(reply.substr(cut)), std::back_inserter(tokens));
      if (ReadReply(rules, text_rules_, tokens) != whole) return Invalid("differs at {}", cut);
    }
    constexpr const char* kKinds[] = {"reasoning", "answer", "call", "arguments"};
    Json parts = Json::array();
    for (const ReplyPart& part : whole.parts) {
      parts.push_back(Json::array({kKinds[static_cast<int>(part.kind)], part.text}));
    }
    return parts;
  }

  // Whether each token is in its mask, and then the end.
  absl::StatusOr<bool> Allows(const Grammar& grammar, std::vector<TokenId> tokens) {
    tokens.push_back(tokenizer_->FindToken("<|endoftext|>").value());
    const RequestId request = grammars_.StartOpen(grammar, {tokens.back()});
    RETURN_IF_ERROR(grammars_.AwaitOpened(request));
    std::vector<TokenId> last;
    bool is_allowed = true;
    for (size_t i = 0; i < tokens.size() && is_allowed; ++i) {
      ASSIGN_OR_RETURN(const TokenMask mask, grammars_.Ask({request, 0}, last));
      is_allowed = (((*mask)[tokens[i] / 32] >> (tokens[i] % 32)) & 1) != 0;
      last = {tokens[i]};
    }
    grammars_.service().Close(request);
    return is_allowed;
  }

  std::filesystem::path folder_;
  std::unique_ptr<Tokenizer> tokenizer_;
  TextRules text_rules_;
  GrammarClient grammars_;
};

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  using cistern::Json;
  if (argc != 3) return 2;
  cistern::Driver driver(argv[1], argv[2]);
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<Json> answer = driver.Answer(Json::parse(line));
    std::cout << (answer.ok() ? *answer : Json{{"error", cistern::MessageOf(answer.status())}})
              << '\n'
              << std::flush;
  }
}
