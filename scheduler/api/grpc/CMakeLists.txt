cistern_proto(cistern_reflection_proto ${GRPC_PROTO_DIR} grpc/reflection/v1/reflection.proto)

cistern_library(cistern_grpc_api
  SOURCES chat_codec.cc dispatcher.cc error_details.cc grpc_server.cc message_reader.cc
          parse_message.cc reply_codec.cc request_codec.cc server_call.cc status_codec.cc
          relay/frame_filter.cc relay/relay.cc relay/relay_connection.cc services/admin_service.cc
          services/batch_row_method.cc services/complete_method.cc services/health_service.cc
          services/inference_service.cc services/reflection_service.cc
  DEPS cistern_batch_request cistern_health_proto cistern_inference_proto cistern_reflection_proto
       cistern_security)
