#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cistern::tokenizer {

// Stores many short strings in one buffer, with four bytes of overhead each. Their total size must
// be under 4 GiB.
class StringList {
 public:
  void Append(std::string_view text) {
    text_ += text;
    ends_.push_back(text_.size());
  }

  void ShrinkToFit() {
    text_.shrink_to_fit();
    ends_.shrink_to_fit();
  }

  std::string_view operator[](int index) const {
    const uint32_t begin = index == 0 ? 0 : ends_[index - 1];
    return {text_.data() + begin, ends_[index] - begin};
  }

  int size() const { return static_cast<int>(ends_.size()); }
  int64_t memory_bytes() const { return text_.capacity() + ends_.capacity() * sizeof(uint32_t); }

 private:
  std::string text_;
  std::vector<uint32_t> ends_;
};

}  // namespace cistern::tokenizer
