// Lets the parity test call a Tokenizer. Takes a model's folder, then answers each line of
// standard input, a JSON request, with a line of JSON:
//   {"encode": text, "add_special_tokens": bool, "literal": bool}  the ids
//   {"decode": ids, "skip_special_tokens": bool}                   the text
//   {"round_trip": text}                                           the text of its ids
// A failure is {"error": message}.
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {
namespace {

using Json = nlohmann::json;

absl::StatusOr<std::string> Answer(const Tokenizer& tokenizer, const Json& request) {
  if (request.contains("decode")) {
    const auto tokens = request["decode"].get<std::vector<TokenId>>();
    return Json(tokenizer.Decode(tokens, request["skip_special_tokens"])).dump();
  }
  const bool round_trip = request.contains("round_trip");
  const std::string text = request[round_trip ? "round_trip" : "encode"];
  std::vector<ByteRange> literal;
  if (request.value("literal", false)) literal = tokenizer.FindSpecialTokens(text);
  ASSIGN_OR_RETURN(const std::vector<TokenId> tokens,
                   tokenizer.Encode(text, {request.value("add_special_tokens", false), literal}));
  return (round_trip ? Json(tokenizer.Decode(tokens, false)) : Json(tokens)).dump();
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const auto tokenizer = cistern::Tokenizer::LoadFolder(argv[1]);
  if (!tokenizer.ok()) {
    std::cerr << tokenizer.status() << '\n';
    return 1;
  }
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    const auto answer = cistern::Answer(**tokenizer, nlohmann::json::parse(line));
    std::cout << (answer.ok() ? *answer
                              : nlohmann::json{{"error", answer.status().ToString()}}.dump())
              << '\n';
  }
  return 0;
}
