// Every method that the server has, a service at a time. `services` must outlive them.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/api/grpc/call.h"

namespace cistern {
struct Services;
}

namespace cistern::grpc_api {

void AddInferenceMethods(const Services& services, std::vector<Method>& methods);
void AddAdminMethods(const Services& services, std::vector<Method>& methods);
void AddHealthMethods(const Services& services, std::vector<Method>& methods);
void AddReflectionMethods(std::vector<Method>& methods);

// Two of the inference methods.
Method BatchRowMethod(const Services& services);
Method CompleteMethod(const Services& services);

// A method whose every call gets a `MethodHandler(call, services)`.
template <typename MethodHandler>
Method MethodOf(std::string path, CallKind kind, const Services& services) {
  return {std::move(path), kind,
          [&services](Call& call) { return std::make_unique<MethodHandler>(call, services); }};
}

}  // namespace cistern::grpc_api
