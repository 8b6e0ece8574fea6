# cistern_proto(name root file): compiles root/file into a library of messages and gRPC stubs.
function(cistern_proto name root file)
  string(REGEX REPLACE "\\.proto$" "" stem ${CMAKE_CURRENT_BINARY_DIR}/${file})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${root} ${file}
            --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
    DEPENDS ${root}/${file})
  add_library(${name} STATIC ${stem}.pb.cc ${stem}.grpc.pb.cc)
  target_include_directories(${name} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
  cistern_use_library_headers(${name})
endfunction()

find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATHS /usr/share/grpc-proto REQUIRED)

cistern_proto(cistern_inference_proto ${CMAKE_CURRENT_SOURCE_DIR} cistern/v1/inference.proto)
cistern_proto(cistern_worker_proto ${CMAKE_CURRENT_SOURCE_DIR} cistern/worker/v1/worker.proto)
cistern_proto(cistern_health_proto ${GRPC_PROTO_DIR} grpc/health/v1/health.proto)
