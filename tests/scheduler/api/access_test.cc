#include "scheduler/api/access.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>

#include "scheduler/api/key_file.h"
#include "scheduler/api/tcp.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using testing::ElementsAre;

absl::StatusOr<std::vector<std::string>> KeysIn(std::string_view text) {
  const TempDir folder;
  WriteFile(folder.path() / "keys", text);
  return ReadKeyFile(folder.path() / "keys");
}

TEST(KeyFile, IsReadHoweverAnEditorSavedIt) {
  for (const char* text : {"a\nb#\n", "a\nb#", "a\r\n\r\nb#\r\n", "a\rb#\r", "\uFEFFa\nb#\n",
                           "  a\t\n \n\nb# \n", "# team one\na\n  #old\nb#\n"}) {
    EXPECT_THAT(KeysIn(text).value(), ElementsAre("a", "b#")) << text;
  }
}

TEST(KeyFile, AKeyThatNoHeaderCouldCarryIsRefusedByItsLine) {
  EXPECT_THAT(KeysIn("a\r\n\r\nb # team\r\n"), FailsWith("line 3"));
  EXPECT_THAT(KeysIn("a\u00A0\n"), FailsWith("line 1"));
  EXPECT_THAT(KeysIn(std::string(kMaxKeyBytes, 'k')), IsOk());
  EXPECT_THAT(KeysIn(std::string(kMaxKeyBytes + 1, 'k')), FailsWith("line 1"));
}

TEST(AccessPolicy, OnlyTheWholeKeyAfterBearerMatches) {
  const AccessPolicy policy = *AccessPolicy::Create({.api_keys = {"secret"}});
  for (const char* header : {"Bearer secret", "bearer secret", "BEARER   secret "}) {
    EXPECT_THAT(policy.Check(Privilege::kUse, header), IsOk()) << header;
  }
  for (const char* header : {"", "Bearer", "Bearer ", "secret", "Basic secret", "Bearersecret",
                             "Bearer secre", "Bearer secrets", "Bearer Secret"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(policy.Check(Privilege::kUse, header).status())) << header;
  }
}

TEST(AccessPolicy, EachKeyHasItsOwnIdAndPrivilegesEvenIfItIsListedTwice) {
  const AccessPolicy policy =
      *AccessPolicy::Create({.api_keys = {"a", "b", "a", "c"}, .admin_keys = {"x", "y", "x"}});
  std::set<KeyId> ids = {KeyId::kNone};
  for (const std::string key : {"a", "b", "c", "x", "y"}) {
    EXPECT_TRUE(ids.insert(policy.Check(Privilege::kUse, "Bearer " + key).value()).second);
    EXPECT_EQ(policy.Check(Privilege::kControl, "Bearer " + key).ok(), key >= "x") << key;
  }
}

TEST(IsLoopback, IsTrueOnlyOfAddressesThatNoOtherMachineCanReach) {
  for (const char* host : {"127.0.0.1", "127.8.9.10", "localhost", "::1"}) {
    EXPECT_TRUE(IsLoopback(host)) << host;
  }
  for (const char* host : {"0.0.0.0", "0", "::", "10.0.0.127", "128.0.0.1", "fd00::1", ""}) {
    EXPECT_FALSE(IsLoopback(host)) << host;
  }
}

}  // namespace
}  // namespace cistern
