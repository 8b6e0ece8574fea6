#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <utility>

#include "common/utf8.h"
#include "scheduler/api/http/routes.h"
#include "scheduler/dialects/anthropic/request.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/tokenizer_request.h"

namespace cistern {
namespace {

// A result that is held until it has been written.
template <typename T>
struct Charged {
  Charge charge;
  T value;
};

template <typename T>
absl::StatusOr<Charged<T>> ChargeFor(const Services& services, T value) {
  const size_t bytes = value.capacity() * sizeof(typename T::value_type);
  ASSIGN_OR_RETURN(Charge charge, services.memory.ChargeResults(static_cast<int64_t>(bytes)));
  return Charged<T>{std::move(charge), std::move(value)};
}

Pending<Charged<std::vector<TokenId>>> TokenizeOnIntake(Exchange& exchange,
                                                        decltype(&ParseTokenize) parse) {
  using Result = Charged<std::vector<TokenId>>;
  return OnIntake<Result>(
      exchange, [parse, services = exchange.services()](Body body) -> absl::StatusOr<Result> {
        ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(body.text));
        ASSIGN_OR_RETURN(TokenizeRequest request,
                         parse(json, services.model.name, services.model.ignore_unknown_fields));
        ASSIGN_OR_RETURN(std::vector<TokenId> tokens,
                         services.validator.ForBody(std::ssize(body.text))
                             .Tokenize(std::move(request.prompt), request.add_special_tokens));
        return ChargeFor(services, std::move(tokens));
      });
}

Pending<Charged<std::string>> DetokenizeOnIntake(Exchange& exchange) {
  using Result = Charged<std::string>;
  return OnIntake<Result>(
      exchange, [services = exchange.services()](Body body) -> absl::StatusOr<Result> {
        ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(body.text));
        ASSIGN_OR_RETURN(
            const DetokenizeRequest request,
            ParseDetokenize(json, services.model.name, services.model.ignore_unknown_fields));
        ASSIGN_OR_RETURN(std::string text,
                         services.validator.Detokenize(request.tokens, request.skip_special_tokens,
                                                       services.limits.max_request_bytes));
        return ChargeFor(services, std::move(text));
      });
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] == '%' && index + 2 < text.size() && absl::ascii_isxdigit(text[index + 1]) &&
        absl::ascii_isxdigit(text[index + 2])) {
      decoded += absl::HexStringToBytes({&text[index + 1], 2});
      index += 2;
    } else {
      decoded += text[index];
    }
  }
  return decoded;
}

void WriteModel(Exchange& exchange) {
  JsonWriter& json = exchange.json;
  json.BeginObject().Key("id").String(exchange.services().model.name);
  json.Key("object").String("model").Key("created").Int(exchange.context.start_time);
  json.Key("owned_by").String("cistern");
  json.Key("max_model_len").Int(exchange.services().capacity.max_model_len).EndObject();
}

bool NamesServedModel(const Exchange& exchange) {
  const std::string_view name = std::string_view(exchange.path).substr(sizeof("/v1/models/") - 1);
  return PercentDecoded(name) == exchange.services().model.name;
}

// The tokens that tokenizer_config.json names. Without it, the model's first end token.
void WriteNamedTokens(JsonWriter& json, const ServedModel& model) {
  for (const auto& [name, token] : model.named_tokens) json.Key(name).String(token);
  if (model.named_tokens.contains("eos_token")) return;
  json.Key("eos_token");
  if (model.eos_tokens.empty()) {
    json.Null();
  } else {
    json.String(ToValidUtf8(model.tokenizer->TokenBytes(model.eos_tokens.front())));
  }
}

}  // namespace

ReplyCoroutine ServeModels(Exchange& exchange) {
  exchange.json.BeginObject().Key("object").String("list").Key("data").BeginArray();
  WriteModel(exchange);
  exchange.json.EndArray().EndObject();
  return {};
}

ReplyCoroutine ServeModel(Exchange& exchange) {
  if (exchange.path.ends_with("/models/")) return ServeModels(exchange);
  if (!NamesServedModel(exchange)) {
    return ReplyWithError(exchange, UnknownModel(exchange.services().model.name));
  }
  WriteModel(exchange);
  return {};
}

ReplyCoroutine ServeCountTokens(Exchange& exchange) {
  auto pending = TokenizeOnIntake(exchange, anthropic::ParseCountTokens);
  while (!pending.ready()) co_yield Progress::kWaiting;
  if (const auto& tokens = pending.result(); tokens.ok()) {
    exchange.json.BeginObject().Key("input_tokens").Int(std::ssize(tokens->value)).EndObject();
  } else {
    co_yield ReplyWithError(exchange, tokens.status());
  }
}

ReplyCoroutine ServeTokenize(Exchange& exchange) {
  auto pending = TokenizeOnIntake(exchange, ParseTokenize);
  while (!pending.ready()) co_yield Progress::kWaiting;
  if (!pending.result().ok()) {
    co_yield ReplyWithError(exchange, pending.result().status());
    co_return;
  }
  const std::vector<TokenId>& tokens = pending.result()->value;
  JsonWriter& json = exchange.json;
  json.BeginObject().Key("count").Int(std::ssize(tokens));
  json.Key("max_model_len").Int(exchange.services().capacity.max_model_len).Key("tokens");
  co_yield WriteTokenIds(json, tokens);
  json.EndObject();
}

ReplyCoroutine ServeDetokenize(Exchange& exchange) {
  auto pending = DetokenizeOnIntake(exchange);
  while (!pending.ready()) co_yield Progress::kWaiting;
  if (!pending.result().ok()) {
    co_yield ReplyWithError(exchange, pending.result().status());
    co_return;
  }
  exchange.json.BeginObject().Key("prompt");
  co_yield WriteLongString(exchange.json, pending.result()->value);
  exchange.json.EndObject();
}

ReplyCoroutine ServeTokenizerInfo(Exchange& exchange) {
  const ServedModel& model = exchange.services().model;
  JsonWriter& json = exchange.json;
  json.BeginObject().Key("vocab_size").Int(model.tokenizer->vocab_size());
  json.Key("model_max_length").Int(exchange.services().capacity.max_model_len);
  WriteNamedTokens(json, model);
  json.Key("chat_template");
  if (model.chat_template) {
    co_yield WriteLongString(json, model.chat_template->source());
  } else {
    json.Null();
  }
  json.EndObject();
}

}  // namespace cistern
