#pragma once

#include <coroutine>
#include <cstdint>
#include <exception>
#include <utility>

namespace cistern {

enum class Progress : uint8_t {
  kMore,     // A piece is full. Take it, then resume.
  kWaiting,  // Nothing more can be written yet. Resuming too early is harmless.
  kDone,
};

// A coroutine that writes a reply, or a part of one, a piece at a time, so that a reply of any size
// reads as straight-line code and is never held whole. Inside one,
//
//   co_yield Progress::kMore;       returns to whoever called Resume
//   co_yield WriteChoice(json, i);  runs a nested coroutine to its end
//
// Nothing runs before the first Resume, and whatever the arguments refer to must outlive it.
// Destroying it part-way destroys its variables.
class [[nodiscard]] ReplyCoroutine {
 public:
  struct promise_type;  // NOLINT(readability-identifier-naming): the language fixes this name.

  ReplyCoroutine() = default;  // Writes nothing.
  ReplyCoroutine(ReplyCoroutine&& other) noexcept
      : handle_(std::exchange(other.handle_, nullptr)) {}
  ReplyCoroutine& operator=(ReplyCoroutine other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~ReplyCoroutine() {
    if (handle_) handle_.destroy();
  }

  Progress Resume();

 private:
  explicit ReplyCoroutine(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// NOLINTBEGIN(readability-convert-member-functions-to-static): called through an instance.
struct ReplyCoroutine::promise_type {
  ReplyCoroutine get_return_object() {
    return ReplyCoroutine(std::coroutine_handle<promise_type>::from_promise(*this));
  }
  std::suspend_always initial_suspend() noexcept { return {}; }
  std::suspend_always final_suspend() noexcept { return {}; }
  void return_void() {}
  void unhandled_exception() { std::terminate(); }

  std::suspend_always yield_value(Progress value) {
    progress = value;
    return {};
  }
  std::suspend_always yield_value(ReplyCoroutine&& value) {
    part = &value;
    return {};
  }

  Progress progress = Progress::kDone;
  // The nested coroutine that is running. It is a temporary of the suspended co_yield.
  ReplyCoroutine* part = nullptr;
};
// NOLINTEND(readability-convert-member-functions-to-static)

inline Progress ReplyCoroutine::Resume() {
  while (handle_ && !handle_.done()) {
    promise_type& promise = handle_.promise();
    if (promise.part != nullptr) {
      const Progress progress = promise.part->Resume();
      if (progress != Progress::kDone) return progress;
      promise.part = nullptr;
    }
    handle_.resume();
    if (!handle_.done() && promise.part == nullptr) return promise.progress;
  }
  return Progress::kDone;
}

}  // namespace cistern
