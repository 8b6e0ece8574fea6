// Writes a value as bytes, for another process of the same build on the same machine to read. A
// value is a number, a string, or a vector, optional, variant or struct of values.
#pragma once

#include <boost/pfr/core.hpp>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "common/byte_reader.h"

namespace cistern::wire {

// A type that is copied as it lies in memory. It has no padding, and any bytes are a value of it.
template <typename T>
concept Plain = (std::has_unique_object_representations_v<T> || std::is_floating_point_v<T>) &&
                !std::is_same_v<T, bool>;

template <typename T, template <typename...> typename Template>
inline constexpr bool kIs = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename T>
concept List = kIs<T, std::vector> || kIs<T, std::basic_string>;

// Calls `sink(std::string_view)` with each run of the value's bytes.
template <typename T>
void Write(const T& value, const auto& sink) {
  if constexpr (Plain<T> || std::is_same_v<T, bool>) {
    sink(std::string_view(reinterpret_cast<const char*>(&value), sizeof(value)));
  } else if constexpr (List<T>) {
    Write(static_cast<uint32_t>(value.size()), sink);
    if constexpr (Plain<typename T::value_type>) {
      sink({reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0])});
    } else {
      for (const auto& item : value) Write(item, sink);
    }
  } else if constexpr (kIs<T, std::optional>) {
    Write(value.has_value(), sink);
    if (value) Write(*value, sink);
  } else if constexpr (kIs<T, std::variant>) {
    Write(static_cast<uint8_t>(value.index()), sink);
    std::visit([&](const auto& held) { Write(held, sink); }, value);
  } else {
    boost::pfr::for_each_field(value, [&](const auto& field) { Write(field, sink); });
  }
}

template <typename T>
size_t SizeOf(const T& value) {
  size_t size = 0;
  Write(value, [&](std::string_view bytes) { size += bytes.size(); });
  return size;
}

template <typename T>
std::string Encode(const T& value) {
  std::string encoded;
  encoded.reserve(SizeOf(value));
  Write(value, [&](std::string_view bytes) { encoded.append(bytes); });
  return encoded;
}

// Each of these returns false if the bytes are not such a value.

template <typename T>
bool Read(ByteReader& reader, T& value);

template <List T>
bool ReadList(ByteReader& reader, T& list) {
  const size_t size = reader.Take<uint32_t>();
  if constexpr (Plain<typename T::value_type>) {
    const std::string_view bytes = reader.Bytes(size * sizeof(list[0]));
    list.resize(bytes.size() / sizeof(list[0]));
    if (!list.empty()) std::memcpy(list.data(), bytes.data(), bytes.size());
  } else {
    // It grows as items are read, so that a false size allocates nothing.
    while (list.size() < size) {
      if (!Read(reader, list.emplace_back())) return false;
    }
  }
  return !reader.overran();
}

template <typename... Alternatives>
bool ReadVariant(ByteReader& reader, std::variant<Alternatives...>& variant) {
  int index = reader.Take<uint8_t>();
  return ((index-- == 0 && Read(reader, variant.template emplace<Alternatives>())) || ...);
}

template <typename T>
bool Read(ByteReader& reader, T& value) {
  bool ok = true;
  if constexpr (std::is_same_v<T, bool>) {
    value = reader.Take<uint8_t>() != 0;
  } else if constexpr (Plain<T>) {
    reader.Bytes(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value));
  } else if constexpr (List<T>) {
    ok = ReadList(reader, value);
  } else if constexpr (kIs<T, std::optional>) {
    ok = reader.Take<uint8_t>() == 0 || Read(reader, value.emplace());
  } else if constexpr (kIs<T, std::variant>) {
    ok = ReadVariant(reader, value);
  } else {
    boost::pfr::for_each_field(value, [&](auto& field) { ok = ok && Read(reader, field); });
  }
  return ok && !reader.overran();
}

template <typename T>
std::optional<T> Decode(std::string_view bytes) {
  ByteReader reader(bytes);
  T value{};
  if (!Read(reader, value) || !reader.rest().empty()) return std::nullopt;
  return value;
}

}  // namespace cistern::wire
