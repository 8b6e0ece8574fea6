// Server reflection. gRPC's own takes a thread for each call, and reads messages of any size.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>

#include "cistern/v1/inference.pb.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "scheduler/api/grpc/parse_message.h"
#include "scheduler/api/grpc/services/methods.h"

namespace cistern::grpc_api {
namespace {

using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using Request = grpc::reflection::v1::ServerReflectionRequest;
using Response = grpc::reflection::v1::ServerReflectionResponse;

// None of them imports another file or has extensions.
std::array<const FileDescriptor*, 3> PublicFiles() {
  return {v1::GenerateRequest::descriptor()->file(),
          grpc::health::v1::HealthCheckRequest::descriptor()->file(),
          Request::descriptor()->file()};
}

bool IsPublic(const FileDescriptor* file) { return std::ranges::count(PublicFiles(), file) > 0; }

void SetError(absl::StatusCode code, const char* message, Response& response) {
  response.mutable_error_response()->set_error_code(static_cast<int>(code));
  response.mutable_error_response()->set_error_message(message);
}

void SetFile(const FileDescriptor* file, Response& response) {
  if (!IsPublic(file)) {
    SetError(absl::StatusCode::kNotFound, "no file has that", response);
    return;
  }
  google::protobuf::FileDescriptorProto message;
  file->CopyTo(&message);
  file->CopyJsonNameTo(&message);
  response.mutable_file_descriptor_response()->add_file_descriptor_proto(
      message.SerializeAsString());
}

Response Answer(const Request& request) {
  // Asking for the files also loads them, without which the pool would not find a method by name.
  const auto files = PublicFiles();
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  Response response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  if (request.has_list_services()) {
    for (const FileDescriptor* file : files) {
      for (int i = 0; i < file->service_count(); ++i) {
        response.mutable_list_services_response()->add_service()->set_name(
            file->service(i)->full_name());
      }
    }
  } else if (request.has_file_by_filename()) {
    SetFile(pool.FindFileByName(request.file_by_filename()), response);
  } else if (request.has_file_containing_symbol()) {
    SetFile(pool.FindFileContainingSymbol(request.file_containing_symbol()), response);
  } else if (request.has_all_extension_numbers_of_type()) {
    const auto* type = pool.FindMessageTypeByName(request.all_extension_numbers_of_type());
    if (type != nullptr && IsPublic(type->file())) {
      response.mutable_all_extension_numbers_response()->set_base_type_name(type->full_name());
    } else {
      SetError(absl::StatusCode::kNotFound, "no such type", response);
    }
  } else if (request.has_file_containing_extension()) {
    SetError(absl::StatusCode::kNotFound, "no such extension", response);
  } else {
    SetError(absl::StatusCode::kInvalidArgument, "the request asks for nothing", response);
  }
  return response;
}

class Reflection final : public Handler {
 public:
  using Handler::Handler;

  void OnMessage(std::shared_ptr<Body> body) override {
    Request request;
    const absl::Status parsed = ParseMessage(body->Take(), request);
    parsed.ok() ? call().Write(Answer(request).SerializeAsString()) : call().Finish(parsed);
  }
  void OnWritten() override { call().Read(); }
  void OnEndOfInput() override { call().Finish(absl::OkStatus()); }
};

}  // namespace

void AddReflectionMethods(std::vector<Method>& methods) {
  // The two versions differ only in their names.
  for (const char* version : {"v1", "v1alpha"}) {
    methods.push_back(
        {fmt::format("/grpc.reflection.{}.ServerReflection/ServerReflectionInfo", version),
         CallKind::kControl, [](Call& call) { return std::make_unique<Reflection>(call); }});
  }
}

}  // namespace cistern::grpc_api
