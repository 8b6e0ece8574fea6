#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

namespace cistern::gpusim {

// Something for a stream to do. A graph runs the same work many times.
struct Work {
  std::function<void()> run;
  // The pinned memory that it reads and writes when it runs.
  std::span<const std::byte> host_source;
  std::span<const std::byte> host_target;
  // For work that needs another process: whether `run` can be called yet. Until then it holds up
  // its stream.
  std::function<bool()> ready;
};

using Graph = std::vector<Work>;

// The streams of a device. Work runs as late as is legal: when the host waits for its stream.
class Streams {
 public:
  Streams();

  cudaStream_t Create(bool blocking);
  void Destroy(cudaStream_t handle);

  // Queues the work, or records it if the stream is being captured.
  void Enqueue(cudaStream_t handle, Work work);
  // Throws if a real launch would block until another process acts.
  void CheckBacklog(cudaStream_t handle);
  // Throws if loading code, which may wait for the whole device, would block in that way.
  void CheckMayLoad(std::string_view what) const;
  void Wait(cudaStream_t handle);
  void WaitForAll();
  bool IsIdle(cudaStream_t handle);
  // Returns false the first time after new work, to exercise polling loops. Then runs all that is
  // ready.
  bool Poll(cudaStream_t handle);

  void BeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode);
  Graph EndCapture(cudaStream_t handle);
  bool IsCapturing(cudaStream_t handle);
  // Throws if a capture forbids this thread such calls as cudaMalloc.
  void CheckUnsafeCall() const;

 private:
  struct Queued {
    Work work;
    uint64_t order;                     // Among the work of all streams.
    std::optional<size_t> source_hash;  // Of what `host_source` held when this was queued.
  };

  struct Capture {
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    Graph graph;
  };

  struct Stream {
    bool blocking = true;  // Whether it synchronises with the default stream.
    bool polled = false;
    std::deque<Queued> queue;
    std::optional<Capture> capture;
  };

  Stream& Find(cudaStream_t handle);
  Stream& FindUncaptured(cudaStream_t handle);
  Stream& default_stream() { return streams_[0]; }
  // Runs the stream's work that came before `order`, and whatever that has to wait for.
  void RunUntil(Stream& stream, uint64_t order);
  void RunDependencies(const Stream& stream, uint64_t order);
  void Run(const Stream& stream, const Queued& queued);

  std::map<uintptr_t, Stream> streams_;
  uintptr_t next_handle_ = 16;  // Lower ones name the default streams.
  uint64_t next_order_ = 0;
};

}  // namespace cistern::gpusim
