#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <variant>

namespace cistern {

enum class LogFormat : uint8_t { kText, kJson };
enum class LogLevel : uint8_t { kInfo, kWarning };

// The server's log, a line an event, on stderr. Thread-safe. After QueueStderr, writing never
// blocks.
class Log {
 public:
  struct Field {
    std::string_view name;
    std::variant<int64_t, double, std::string_view> value;
  };
  using Fields = std::initializer_list<Field>;

  explicit Log(LogFormat format, LogLevel least = LogLevel::kInfo);
  ~Log();

  void Info(std::string_view message, Fields fields = {});
  void Warning(std::string_view message, Fields fields = {});

 private:
  struct Sink;
  std::unique_ptr<Sink> sink_;
  LogFormat format_;
};

}  // namespace cistern
