// Has the kernel bound this process, since XGrammar cannot bound itself.
#pragma once

#include <chrono>
#include <cstdint>

namespace cistern {

// Limits the address space and the stack, and turns core dumps off. A child inherits the limits,
// and may set its own.
void LimitMemory(int64_t bytes);

// Has the kernel send SIGPROF, which is fatal, after this much more CPU time. Zero calls that off.
void LimitCpuTime(std::chrono::milliseconds time);

}  // namespace cistern
