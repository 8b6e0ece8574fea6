#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/status.h"
#include "scheduler/batch/input/row_splitter.h"
#include "scheduler/client/client_options.h"
#include "scheduler/server/hosted_model.h"

namespace cistern {

struct BatchFlags : HostFlags {
  std::string input;
  std::string output;
  std::optional<InputFormat> input_format;
  std::string encoding{kDefaultEncoding};
  bool overwrite = false;

  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<uint64_t> seed;

  bool uses_server = false;  // If not, the job loads a model of its own.
  ClientOptions client;
  double retry_timeout_seconds = 600;
};

// `cistern batch`. Once every row is written, returns how many of them are error rows.
absl::StatusOr<int64_t> RunBatch(const BatchFlags& flags);

}  // namespace cistern
