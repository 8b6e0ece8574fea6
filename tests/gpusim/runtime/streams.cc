#include "tests/gpusim/runtime/streams.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

// NVIDIA gives no figure. This one is commonly measured.
constexpr size_t kLaunchQueueLength = 1024;

size_t Hash(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

}  // namespace

Streams::Streams() { streams_.try_emplace(0); }

cudaStream_t Streams::Create(bool blocking) {
  streams_[next_handle_].blocking = blocking;
  return std::bit_cast<cudaStream_t>(next_handle_++);
}

void Streams::Destroy(cudaStream_t handle) {
  if (&Find(handle) == &default_stream()) throw Refusal(cudaErrorInvalidResourceHandle);
  RunUntil(Find(handle), next_order_);
  streams_.erase(std::bit_cast<uintptr_t>(handle));
}

void Streams::Enqueue(cudaStream_t handle, Work work) {
  Stream& stream = Find(handle);
  if (stream.capture) {
    stream.capture->graph.push_back(std::move(work));
    return;
  }
  // Only the stream itself may change an upload's source before the upload has run.
  std::optional<size_t> source_hash;
  if (!work.host_source.empty() &&
      std::none_of(stream.queue.begin(), stream.queue.end(), [&](const Queued& earlier) {
        return Overlap(earlier.work.host_target, work.host_source);
      })) {
    source_hash = Hash(work.host_source);
  }
  stream.queue.push_back({std::move(work), next_order_++, source_hash});
  stream.polled = false;
}

void Streams::CheckBacklog(cudaStream_t handle) {
  const std::deque<Queued>& queue = Find(handle).queue;
  if (queue.size() > kLaunchQueueLength &&
      std::any_of(queue.begin(), queue.end() - kLaunchQueueLength,
                  [](const Queued& queued) { return queued.work.ready != nullptr; })) {
    Fail(cudaErrorIllegalState, "the launch queue is full behind a collective");
  }
}

void Streams::CheckMayLoad(std::string_view what) const {
  for (const auto& [id, stream] : streams_) {
    if (std::ranges::any_of(stream.queue,
                            [](const Queued& each) { return each.work.ready != nullptr; })) {
      Fail(cudaErrorIllegalState, what, " is first used behind a collective");
    }
  }
}

void Streams::Wait(cudaStream_t handle) {
  Stream& stream = FindUncaptured(handle);
  RunUntil(stream, next_order_);
  if (&stream == &default_stream()) RunDependencies(stream, next_order_);
}

void Streams::WaitForAll() {
  for (auto& [id, stream] : streams_) {
    if (stream.capture) {
      Fail(cudaErrorStreamCaptureUnsupported, "waiting for the device during a capture");
    }
    RunUntil(stream, next_order_);
  }
}

bool Streams::IsIdle(cudaStream_t handle) { return FindUncaptured(handle).queue.empty(); }

bool Streams::Poll(cudaStream_t handle) {
  Stream& stream = FindUncaptured(handle);
  if (!std::exchange(stream.polled, true)) return false;
  while (!stream.queue.empty()) {
    const Queued& next = stream.queue.front();
    if (next.work.ready && !next.work.ready()) return false;
    RunUntil(stream, next.order + 1);
  }
  Wait(handle);
  return true;
}

void Streams::BeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Stream& stream = Find(handle);
  if (&stream == &default_stream()) {
    Fail(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
  }
  if (stream.capture) Fail(cudaErrorIllegalState, "the stream is already being captured");
  stream.capture = {mode, std::this_thread::get_id()};
}

Graph Streams::EndCapture(cudaStream_t handle) {
  std::optional<Capture> capture = std::exchange(Find(handle).capture, std::nullopt);
  if (!capture) Fail(cudaErrorIllegalState, "the stream is not being captured");
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    Fail(cudaErrorStreamCaptureWrongThread, "another thread began this capture");
  }
  return std::move(capture->graph);
}

bool Streams::IsCapturing(cudaStream_t handle) { return Find(handle).capture.has_value(); }

void Streams::CheckUnsafeCall() const {
  for (const auto& [id, stream] : streams_) {
    if (!stream.capture || stream.capture->mode == cudaStreamCaptureModeRelaxed) continue;
    if (stream.capture->mode == cudaStreamCaptureModeGlobal ||
        stream.capture->thread == std::this_thread::get_id()) {
      Fail(cudaErrorStreamCaptureUnsupported, "not allowed during a capture");
    }
  }
}

Streams::Stream& Streams::Find(cudaStream_t handle) {
  const auto found = streams_.find(std::bit_cast<uintptr_t>(handle));
  if (found == streams_.end()) Fail(cudaErrorInvalidResourceHandle, "there is no such stream");
  if (handle == nullptr) {
    for (const auto& [id, stream] : streams_) {
      if (stream.blocking && stream.capture) {
        Fail(cudaErrorStreamCaptureImplicit,
             "using the default stream during the capture of a blocking one");
      }
    }
  }
  return found->second;
}

Streams::Stream& Streams::FindUncaptured(cudaStream_t handle) {
  Stream& stream = Find(handle);
  if (stream.capture) {
    Fail(cudaErrorStreamCaptureUnsupported, "waiting for a stream during its capture");
  }
  CheckUnsafeCall();
  return stream;
}

void Streams::RunUntil(Stream& stream, uint64_t order) {
  while (!stream.queue.empty() && stream.queue.front().order < order) {
    const Queued queued = std::move(stream.queue.front());
    stream.queue.pop_front();
    RunDependencies(stream, queued.order);
    Run(stream, queued);
  }
}

void Streams::RunDependencies(const Stream& stream, uint64_t order) {
  if (&stream != &default_stream()) {
    if (stream.blocking) RunUntil(default_stream(), order);
    return;
  }
  for (auto& [id, other] : streams_) {
    if (other.blocking && &other != &stream) RunUntil(other, order);
  }
}

void Streams::Run(const Stream& stream, const Queued& queued) {
  if (queued.source_hash && *queued.source_hash != Hash(queued.work.host_source)) {
    Fail(cudaErrorIllegalState, "a pinned buffer was changed before the wait for its upload");
  }
  try {
    while (queued.work.ready && !queued.work.ready()) std::this_thread::yield();
    queued.work.run();
  } catch (Fault& fault) {
    for (const auto& [id, other] : streams_) {
      if (&other == &stream || other.queue.empty() || other.queue[0].order > queued.order) continue;
      fault.message += id == 0 ? "; nothing waited for earlier work on the default stream, such as "
                                 "cudaMemset or cudaMemcpy from pageable memory"
                               : "; nothing waited for earlier work on another stream";
      break;
    }
    throw;
  }
}

}  // namespace cistern::gpusim
