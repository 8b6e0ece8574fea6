// Counts what the process holds, by replacing operator new. XGrammar's own figures are estimates,
// and leave matchers out. The process has one thread, so a change in the count belongs to whatever
// ran.
#pragma once

#include <cstdint>

namespace cistern {

int64_t HeldBytes();

// For memory that does not come from operator new. Negative when it is freed.
void CountHeldBytes(int64_t bytes);

}  // namespace cistern
