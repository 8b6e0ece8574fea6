#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "scheduler/api/grpc/parse_message.h"
#include "scheduler/api/grpc/reply_codec.h"
#include "scheduler/api/grpc/request_codec.h"
#include "scheduler/api/grpc/services/control_method.h"
#include "scheduler/api/grpc/services/generation_handler.h"
#include "scheduler/api/grpc/services/methods.h"

namespace cistern::grpc_api {
namespace {

class Generate final : public GenerationHandler {
 public:
  Generate(Call& call, const Services& services)
      : GenerationHandler(call, services, DecodeGenerateRequest, HeldBytes) {}

 private:
  // One message can be on its way to the socket while the next waits for the client.
  static ReplySize HeldBytes(const ValidRequest& request) {
    const int64_t piece_bytes = request.tasks().front().scoring ? kMaxPieceBytes : 0;
    return {2 * std::max(piece_bytes, MaxDeltaBytes(request))};
  }

  void Advance(std::shared_ptr<Generation>& generation) override {
    const ValidRequest& request = generation->request();
    if (!delta_) delta_ = generation->Next();
    if (!delta_) {
      if (const std::optional<absl::Status> ending = generation->ending()) {
        generation.reset();
        call().Finish(*ending);
      }
      return;
    }
    // Once the first delta has come, the prompt's logprobs are complete. They are sent before it.
    const bool first = !std::exchange(started_, true);
    if (first && request.tasks().front().scoring) unsent_ = PromptPositions(*generation);
    const std::string_view id = first ? request.id() : std::string_view();
    call().Write(unsent_.entries.empty()
                     ? EncodeDelta(*generation, *std::exchange(delta_, std::nullopt), id)
                     : EncodePromptLogprobs(unsent_.TakePiece(), id));
  }

  bool started_ = false;
  Positions unsent_;
  std::optional<Delta> delta_;
};

class Score final : public WholeReplyHandler {
 public:
  Score(Call& call, const Services& services)
      : WholeReplyHandler(call, services, DecodeScoreRequest, HeldBytes) {}

 private:
  static ReplySize HeldBytes(const ValidRequest& request) {
    return {MaxPromptLogprobsBytes(request.tasks().front())};
  }

  void Reply(const std::shared_ptr<Generation>& generation) override {
    Offload(
        HeldBytes(generation->request()).fixed_bytes, [generation] { return Encode(*generation); },
        [this](std::string bytes) { call().FinishWith(std::move(bytes)); });
  }

  static absl::StatusOr<std::string> Encode(const Generation& generation) {
    const Finish& finish = *generation.output(0).finish;
    if (finish.reason == FinishReason::kAbort) return absl::AbortedError("the request was aborted");
    return EncodeScoreResponse(PromptPositions(generation), finish);
  }
};

struct ChargedReply {
  Charge charge;
  std::string bytes;
};

// A call that needs only the tokenizer.
template <absl::StatusOr<ChargedReply> (*Answer)(const Services&, Body&)>
class TextHandler final : public InferenceHandler {
 public:
  using InferenceHandler::InferenceHandler;

  void OnMessage(std::shared_ptr<Body> body) override {
    Offload(
        body->size(), [&services = services(), body] { return Answer(services, *body); },
        [this](ChargedReply reply) {
          charge_ = std::move(reply.charge);
          call().FinishWith(std::move(reply.bytes));
        });
  }

 private:
  Charge charge_;
};

absl::StatusOr<ChargedReply> Tokenize(const Services& services, Body& body) {
  const Validator validator = services.validator.ForBody(body.size());
  ASSIGN_OR_RETURN(RequestDraft draft, DecodeTokenizeRequest(body.Take()));
  ASSIGN_OR_RETURN(const std::vector<TokenId> tokens,
                   validator.Tokenize(std::move(draft.prompts.front()), draft.add_special_tokens));
  const int vocab_size = services.model.vocab_size;
  ASSIGN_OR_RETURN(Charge charge, services.memory.ChargeResults(
                                      MaxTokenizeResponseBytes(std::ssize(tokens), vocab_size)));
  return ChargedReply{std::move(charge), EncodeTokenizeResponse(tokens, vocab_size)};
}

absl::StatusOr<ChargedReply> Detokenize(const Services& services, Body& body) {
  v1::DetokenizeRequest request;
  RETURN_IF_ERROR(ParseMessage(body.Take(), request));
  const std::span<const TokenId> tokens(request.token_ids().data(), request.token_ids_size());
  absl::StatusOr<std::string> text = services.validator.Detokenize(
      tokens, request.skip_special_tokens(), services.limits.max_request_bytes);
  if (!text.ok()) return RenameField(text.status(), "tokens", "token_ids");
  v1::DetokenizeResponse response;
  response.set_text(*std::move(text));
  ASSIGN_OR_RETURN(Charge charge, services.memory.ChargeResults(response.ByteSizeLong()));
  return ChargedReply{std::move(charge), response.SerializeAsString()};
}

v1::GetModelInfoResponse ModelInfo(const Services& services) {
  const ServedModel& model = services.model;
  v1::GetModelInfoResponse info;
  info.set_name(model.name);
  info.set_model_type(model.family);
  info.set_vocab_size(model.vocab_size);
  info.set_max_model_len(services.capacity.max_model_len);
  info.mutable_eos_token_ids()->Assign(model.eos_tokens.begin(), model.eos_tokens.end());
  info.set_has_chat_template(model.chat_template != nullptr);
  v1::SamplingParams& defaults = *info.mutable_default_sampling();
  defaults.set_temperature(model.default_rules.temperature);
  defaults.set_top_p(model.default_rules.top_p);
  defaults.set_top_k(model.default_rules.top_k);
  defaults.set_min_p(model.default_rules.min_p);
  defaults.set_repetition_penalty(model.default_rules.repetition_penalty);
  info.set_kv_cache_tokens(int64_t{services.capacity.num_blocks} * kBlockSize);
  info.set_block_size(kBlockSize);
  info.set_max_request_bytes(services.limits.max_request_bytes);
  info.set_max_num_seqs(services.capacity.max_num_seqs);
  info.set_fingerprint(model.fingerprint);
  info.set_identity(services.identity.Get().value_or(""));
  info.set_takes_constraints(services.limits.grammar_process_bytes > 0);
  return info;
}

v1::AbortResponse AbortResponse(int num_aborted) {
  v1::AbortResponse response;
  response.set_num_aborted(num_aborted);
  return response;
}

}  // namespace

void AddInferenceMethods(const Services& services, std::vector<Method>& methods) {
  const std::string service = "/cistern.v1.InferenceService/";
  methods.push_back(MethodOf<Generate>(service + "Generate", CallKind::kInference, services));
  methods.push_back(CompleteMethod(services));
  methods.push_back(MethodOf<Score>(service + "Score", CallKind::kInference, services));
  methods.push_back(BatchRowMethod(services));
  methods.push_back(
      MethodOf<TextHandler<Tokenize>>(service + "Tokenize", CallKind::kInference, services));
  methods.push_back(
      MethodOf<TextHandler<Detokenize>>(service + "Detokenize", CallKind::kInference, services));
  methods.push_back(ControlMethod<v1::GetModelInfoRequest>(
      service + "GetModelInfo", [&services](const auto& /*asked*/, const Respond& respond) {
        respond(ModelInfo(services).SerializeAsString());
      }));
  methods.push_back(ControlMethod<v1::AbortRequest>(
      service + "Abort", [&services](const Asked<v1::AbortRequest>& asked, Respond respond) {
        const std::string& id = asked.request.request_id();
        if (id.empty()) {
          respond(FieldError("request_id", "is required"));
          return;
        }
        services.engine.Abort(asked.key, id, Encoded(std::move(respond), AbortResponse));
      }));
}

}  // namespace cistern::grpc_api
