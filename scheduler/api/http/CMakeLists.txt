# Request bodies and replies, with no transport.
cistern_library(cistern_http_json
  SOURCES accept_request.cc batch_request.cc chat_fields.cc common_fields.cc fields.cc http_error.cc
          json_reader.cc json_writer.cc openai_logprobs.cc openai_reply.cc openai_request.cc
          reply_parts.cc sglang_reply.cc sglang_request.cc status_json.cc tokenizer_request.cc
  DEPS cistern_engine)

cistern_library(cistern_http_api
  SOURCES admin_routes.cc admission.cc connection.cc connection_deadlines.cc http_server.cc
          inference_routes.cc model_routes.cc request_head.cc request_parser.cc
          response_head.cc routes.cc socket.cc web_pages.cc
  DEPS cistern_http_json cistern_security cistern_tcp Boost::headers)
