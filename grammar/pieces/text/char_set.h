#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

namespace cistern::pieces {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

// A set of code points.
class CharSet {
 public:
  struct Range {
    char32_t first;
    char32_t last;

    auto operator<=>(const Range&) const = default;
  };

  CharSet() = default;
  CharSet(std::initializer_list<Range> ranges) : CharSet(std::vector<Range>(ranges)) {}
  explicit CharSet(std::vector<Range> ranges);

  static CharSet All() { return {{0, kLastCharacter}}; }
  static CharSet Of(std::u32string_view characters);

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
  CharSet operator-(const CharSet& other) const { return ~(~*this | other); }
  bool operator==(const CharSet&) const = default;

  bool Contains(char32_t character) const;
  bool empty() const { return ranges_.empty(); }
  int64_t size() const;

  // In order, with a gap between each two.
  const std::vector<Range>& ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;
};

}  // namespace cistern::pieces
