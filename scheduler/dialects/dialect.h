// A dialect is one JSON API for generating text, such as OpenAI's chat completions. It parses a
// body into a draft, says how much memory its reply needs, and writes that reply. It knows nothing
// of sockets, validation or detokenising, and no code outside its folder knows its options.
//
// To add one, define a Dialect in a new folder, and name it in the table in api/http/routes.cc.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "common/status.h"
#include "scheduler/dialects/http_error.h"
#include "scheduler/engine/request/generation.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/engine/served_model.h"
#include "scheduler/json/reader.h"
#include "scheduler/json/writer.h"

namespace cistern {

// An accepted request, and where its reply goes.
struct ReplyContext {
  const ServedModel& model;
  Generation& generation;
  JsonWriter& json;

  const ValidRequest& request() const { return generation.request(); }
};

// Writes the reply to one request, and holds the options that only the reply depends on. Whatever
// can be long is written a piece at a time: see ReplyCoroutine. One thread at a time may use it.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // The most that it will hold for this request, counting only what grows with the request. This is
  // charged before anything is written.
  virtual int64_t HeldBytes(const ValidRequest& request) const = 0;

  // What it holds on top of that for each token that a choice has generated. This is charged as the
  // output grows.
  virtual int64_t HeldBytesPerToken(const ValidRequest& /*request*/) const { return 0; }

  // For a request that is not a stream, once it has ended OK.
  virtual ReplyCoroutine WriteWhole(const ReplyContext& reply) = 0;

  // How many of the tokens in that reply were reasoning, once it is written. Only the dialects that
  // batch rows take are asked.
  virtual int64_t num_reasoning_tokens() const { return 0; }

  // For a stream: the server-sent events for each delta in turn, and then those that end it.
  // `ending` is OK, or else why the request failed.
  virtual ReplyCoroutine WriteDelta(const ReplyContext& reply, const Delta& delta) = 0;
  virtual ReplyCoroutine WriteStreamEnd(const ReplyContext& reply, const absl::Status& ending) = 0;
};

struct ParsedRequest {
  RequestDraft draft;
  std::unique_ptr<ReplyWriter> writer;
};

struct Dialect {
  // Checks types and refuses what is not supported; ranges are left to the validator. An unknown
  // model is NOT_FOUND. It holds no more than HttpParseBytes, and the result does not refer to the
  // body. With `ignore_unknown`, a field that it does not know is dropped.
  absl::StatusOr<ParsedRequest> (*parse)(JsonValue body, std::string_view model_name,
                                         bool ignore_unknown);

  // The body of an error response on the dialect's route.
  ReplyCoroutine (*write_error)(JsonWriter& json, HttpError error);
};

}  // namespace cistern
