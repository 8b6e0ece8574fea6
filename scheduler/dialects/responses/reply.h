#pragma once

#include <memory>
#include <string>

#include "scheduler/dialects/dialect.h"

namespace cistern::responses {

// `settings` is for the Envelope.
std::unique_ptr<ReplyWriter> MakeWriter(std::string settings);

}  // namespace cistern::responses
