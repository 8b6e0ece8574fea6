#pragma once

#include "scheduler/engine/server_status.h"
#include "scheduler/json/writer.h"

namespace cistern {

// The members of the object that `/status` and `cistern status --json` give.
void WriteStatus(JsonWriter& json, const ServerStatus& status);

}  // namespace cistern
