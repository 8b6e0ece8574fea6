#include "scheduler/engine/telemetry/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <cctype>
#include <string>

namespace cistern {
namespace {

// As a JSON string, which also keeps a client's request id from starting a line of its own.
std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    if (static_cast<unsigned char>(c) < 0x20) {
      quoted += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string Spell(const Log::Field& field, LogFormat format) {
  if (const auto* integer = std::get_if<int64_t>(&field.value)) return fmt::to_string(*integer);
  if (const auto* real = std::get_if<double>(&field.value)) return fmt::format("{:.4f}", *real);
  const auto text = std::get<std::string_view>(field.value);
  const bool is_word = !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
  return format == LogFormat::kText && is_word ? std::string(text) : Quoted(text);
}

std::string Line(LogFormat format, std::string_view message, Log::Fields fields) {
  const bool json = format == LogFormat::kJson;
  std::string line = json ? "\"message\":" + Quoted(message) : std::string(message);
  for (const Log::Field& field : fields) {
    line += json ? fmt::format(",\"{}\":", field.name) : fmt::format(" {}=", field.name);
    line += Spell(field, format);
  }
  return line;
}

}  // namespace

struct Log::Sink {
  spdlog::logger logger{"cistern", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
};

Log::Log(LogFormat format, LogLevel least) : sink_(std::make_unique<Sink>()), format_(format) {
  if (least == LogLevel::kWarning) sink_->logger.set_level(spdlog::level::warn);
  sink_->logger.set_pattern(format == LogFormat::kJson
                                ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})"
                                : "%Y-%m-%dT%H:%M:%S.%eZ %l %v",
                            spdlog::pattern_time_type::utc);
}

Log::~Log() = default;

void Log::Info(std::string_view message, Fields fields) {
  sink_->logger.info(Line(format_, message, fields));
}

void Log::Warning(std::string_view message, Fields fields) {
  sink_->logger.warn(Line(format_, message, fields));
}

}  // namespace cistern
