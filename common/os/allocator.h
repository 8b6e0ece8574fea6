#pragma once

namespace cistern {

// Makes the heap's resident size follow its live size: one arena for all threads, so that memory
// freed by one is reused by the others, and large buffers mapped on their own, so that freeing one
// returns it to the system. Call it before any thread starts.
void ConfigureAllocator();

// Returns the heap's free pages to the system. Takes up to a few milliseconds.
void ReturnFreeHeap();

}  // namespace cistern
