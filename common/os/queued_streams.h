// Keeps a reader that has stopped, such as a full pipe or a paused terminal, from holding up this
// process. What is written to a queued stream, by Cistern or by a library, goes into a bounded
// queue that a thread of its own writes out. When the queue is full, the oldest writes are dropped.
// A write never blocks, fails or raises a signal.
#pragma once

namespace cistern {

// Call each at most once, before any other thread can use the stream.
void QueueStdout();
void QueueStderr();  // With std::cerr.

// Waits until the queues are written out, but no more than a second. exit() and abort() call this,
// and _exit() does not. Safe in a signal handler.
void FlushQueuedStreams();

}  // namespace cistern
