cistern_library(cistern_dialects
  SOURCES accept_request.cc chat_fields.cc common_fields.cc fields.cc http_error.cc reply_parts.cc
          status_json.cc tokenizer_request.cc openai/batch_request.cc openai/logprobs.cc
          openai/reply.cc openai/request.cc sglang/reply.cc sglang/request.cc
  DEPS cistern_engine cistern_json)
