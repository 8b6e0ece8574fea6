cistern_library(cistern_dialects
  SOURCES accept_request.cc chat_fields.cc choice_text.cc common_fields.cc constraint_fields.cc
          fields.cc http_error.cc kept_output.cc positions.cc reply_items.cc server_events.cc
          status_json.cc tokenizer_request.cc tool_fields.cc typed_objects.cc
          openai/chat_completion.cc openai/chat_message.cc openai/chat_reply.cc
          openai/completion.cc openai/logprobs.cc openai/reply.cc openai/request.cc
          anthropic/messages.cc anthropic/reply.cc anthropic/request.cc
          responses/input.cc responses/objects.cc responses/reply.cc responses/request.cc
          sglang/generate.cc sglang/reply.cc
  DEPS cistern_engine cistern_json)
