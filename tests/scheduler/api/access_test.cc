#include "scheduler/api/access.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>

#include "scheduler/api/allowed_origins.h"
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
    EXPECT_THAT(policy.Check(Privilege::kUse, {.authorization = header}), IsOk()) << header;
  }
  for (const char* header : {"", "Bearer", "Bearer ", "secret", "Basic secret", "Bearersecret",
                             "Bearer secre", "Bearer secrets", "Bearer Secret"}) {
    EXPECT_TRUE(
        absl::IsUnauthenticated(policy.Check(Privilege::kUse, {.authorization = header}).status()))
        << header;
  }
}

TEST(AccessPolicy, EachKeyHasItsOwnIdAndPrivilegesEvenIfItIsListedTwice) {
  const AccessPolicy policy =
      *AccessPolicy::Create({.api_keys = {"a", "b", "a", "c"}, .admin_keys = {"x", "y", "x"}});
  std::set<KeyId> ids = {KeyId::kNone};
  for (const std::string key : {"a", "b", "c", "x", "y"}) {
    const std::string header = "Bearer " + key;
    EXPECT_TRUE(
        ids.insert(policy.Check(Privilege::kUse, {.authorization = header}).value()).second);
    EXPECT_EQ(policy.Check(Privilege::kControl, {.authorization = header}).ok(), key >= "x") << key;
  }
}

TEST(AccessPolicy, ACertificateIsATenantUnlessThereIsAKey) {
  const AccessPolicy policy =
      *AccessPolicy::Create({.admin_keys = {"x"}, .needs_certificate = true});
  const auto id = [&](const char* certificate, const char* header) {
    return policy
        .Check(Privilege::kUse, {.authorization = header, .certificate = DigestOf(certificate)})
        .value();
  };
  EXPECT_EQ(id("one", ""), id("one", "Bearer unused"));
  EXPECT_EQ(id("one", "Bearer x"), id("two", "Bearer x"));
  const std::set ids = {KeyId::kNone, id("one", ""), id("two", ""), id("one", "Bearer x")};
  EXPECT_EQ(ids.size(), 4);
  EXPECT_THAT(policy.Check(Privilege::kUse, Caller{}), FailsWith("client certificate"));
}

TEST(AccessPolicy, WithoutAdminKeysControlNeedsALocalHostName) {
  const AccessPolicy policy = *AccessPolicy::Create({});
  for (const char* host : {"", "127.0.0.1:8000", "127.0.1.1", "LocalHost:9000", "localhost.",
                           "[::1]:8000", "ip6-localhost", "llm.localhost", "0.0.0.0:8000"}) {
    EXPECT_THAT(policy.Check(Privilege::kControl, {.host = host}), IsOk()) << host;
  }
  for (const char* host : {"llm.example", "localhost.example:8000", "127.0.0.1.example",
                           "192.0.2.1:8000", "[2001:db8::1]:8000", "gpubox.local"}) {
    EXPECT_THAT(policy.Check(Privilege::kControl, {.host = host}), FailsWith("host")) << host;
    EXPECT_THAT(policy.Check(Privilege::kUse, {.host = host}), IsOk()) << host;
  }
}

TEST(AllowedOrigins, AreMatchedAsABrowserWritesThem) {
  AllowedOrigins origins;
  ASSERT_THAT(origins.Add("HTTPS://Chat.Example:443/, http://[::1]:3000"), IsOk());
  ASSERT_THAT(origins.Add(R"(["tauri://localhost", "http://a.example:80"])"), IsOk());
  for (const char* origin :
       {"https://chat.example", "http://[::1]:3000", "tauri://localhost", "http://a.example"}) {
    EXPECT_TRUE(origins.Allows(origin)) << origin;
  }
  for (const char* origin : {"http://chat.example", "https://chat.example:8443", "null", "",
                             "https://chat.example.test", "https://my.chat.example"}) {
    EXPECT_FALSE(origins.Allows(origin)) << origin;
  }
  for (const char* list : {"chat.example", "localhost:3000", "https://", "https://*.example",
                           "https://chat.example/app", "http://caf\u00E9.example"}) {
    EXPECT_THAT(origins.Add(list), FailsWith("is not an origin")) << list;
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
