// Whatever a broken grammar process sends, the scheduler decodes it safely or not at all.
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "common/check.h"
#include "common/grammars/protocol.h"
#include "common/grammars/wire.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using cistern::grammar_protocol::Reply;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  if (const std::optional<Reply> reply = cistern::wire::Decode<Reply>(bytes)) {
    CISTERN_CHECK(cistern::wire::Encode(*reply) == bytes);
  }
  return 0;
}
