// Runs ResolveModel for test_hub.py, as the commands do but with short waits between attempts.
//
//   resolve_model_driver MODEL REVISION weights|no-weights

#include <iostream>
#include <string_view>

#include "scheduler/hub/resolve_model.h"

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  cistern::HubOptions options = cistern::HubOptionsFromEnvironment();
  options.revision = argv[2];
  options.weights = std::string_view(argv[3]) == "weights";
  options.retry_delay = std::chrono::milliseconds(1);

  const absl::StatusOr<cistern::ResolvedModel> model = cistern::ResolveModel(argv[1], options);
  if (!model.ok()) {
    std::cerr << "error: " << model.status().message() << '\n';
    return 1;
  }
  std::cout << model->path.string() << '\n';
  return 0;
}
