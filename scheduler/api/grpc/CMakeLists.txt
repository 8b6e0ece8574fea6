cistern_proto(cistern_reflection_proto ${GRPC_PROTO_DIR} grpc/reflection/v1/reflection.proto)

cistern_library(cistern_grpc_api
  SOURCES admin_service.cc batch_row_method.cc dispatcher.cc frame_filter.cc grpc_server.cc
          health_service.cc inference_service.cc message_reader.cc parse_message.cc
          reflection_service.cc relay.cc relay_connection.cc reply_codec.cc request_codec.cc
          server_call.cc status_codec.cc
  DEPS cistern_engine cistern_health_proto cistern_http_api cistern_http_json
       cistern_inference_proto cistern_reflection_proto cistern_security cistern_tcp
       nlohmann_json::nlohmann_json)
