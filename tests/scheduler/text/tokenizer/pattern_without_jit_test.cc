// Runs patterns as on a system that forbids executable memory, where PCRE2 interprets them.
#define PCRE2_CODE_UNIT_WIDTH 8
#include <gtest/gtest.h>
#include <pcre2.h>

#include <string>
#include <string_view>

#include "scheduler/text/tokenizer/pattern.h"
#include "scheduler/text/tokenizer/tokenizer.h"

// Replaces the library's function in this program.
int pcre2_jit_compile(pcre2_code* /*code*/, uint32_t /*options*/) { return PCRE2_ERROR_NOMEMORY; }

namespace cistern::tokenizer {
namespace {

absl::StatusOr<int> CountMatches(std::string_view regex, std::string_view text) {
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::FromRegex(regex));
  int count = 0;
  RETURN_IF_ERROR(pattern.Partition(text, [&](std::string_view /*part*/, bool is_match) {
    count += is_match ? 1 : 0;
    return absl::OkStatus();
  }));
  return count;
}

TEST(PatternWithoutJit, MatchesTheLongestWord) {
  const std::string text = std::string(kMaxWordBytes, ' ') + std::string(kMaxWordBytes, 'a');
  EXPECT_EQ(CountMatches(R"( ?\p{L}+|\s+(?!\S)|\s+)", text).value_or(0), 2);
}

TEST(PatternWithoutJit, BacktrackingThatGrowsWithTheTextIsAnError) {
  EXPECT_EQ(MessageOf(CountMatches("(a|b)+", std::string(100'000, 'a')).status()),
            "the tokenizer's pattern gave up: heap limit exceeded");
}

}  // namespace
}  // namespace cistern::tokenizer
