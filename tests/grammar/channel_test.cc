#include "common/grammars/channel.h"

#include <gtest/gtest.h>

#include "common/grammars/protocol.h"

namespace cistern {
namespace {

namespace protocol = grammar_protocol;

std::pair<Channel, Channel> Connect(size_t max_message_bytes) {
  auto [first, second] = MakeSocketPair().value();
  return {Channel(std::move(first), max_message_bytes),
          Channel(std::move(second), max_message_bytes)};
}

TEST(WireTest, EveryPrefixOfAMessageIsRefused) {
  const std::string bytes = wire::Encode(
      protocol::Call(protocol::Source{{7}, {"structure", {{.field = "a", .strict = false}, {}}}}));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(wire::Decode<protocol::Call>(bytes.substr(0, size))) << size;
  }
  EXPECT_FALSE(wire::Decode<protocol::Call>(bytes + "x"));

  const protocol::Call call = wire::Decode<protocol::Call>(bytes).value_or(protocol::Ping());
  const Grammar& grammar = std::get<protocol::Source>(call).grammar;
  EXPECT_EQ(grammar.structure, "structure");
  ASSERT_EQ(grammar.pieces.size(), 2);
  EXPECT_FALSE(grammar.pieces[0].strict);
  EXPECT_TRUE(grammar.pieces[1].strict);
}

TEST(ChannelTest, MessagesLargerThanTheSocketArriveWholeAndInOrder) {
  auto [sender, receiver] = Connect(8 * kMiB);
  const std::vector<std::string> sent = {std::string(3 * kMiB, 'a'), "", "b"};
  for (const std::string& message : sent) sender.Send(message);
  std::vector<std::string> received;
  while (received.size() < sent.size()) {
    sender.Flush();
    if (auto message = receiver.Receive<std::string>()) received.push_back(*message);
    ASSERT_FALSE(receiver.ended());
  }
  EXPECT_TRUE(received == sent);
}

TEST(ChannelTest, AMessageOverTheLimitEndsIt) {
  auto [sender, receiver] = Connect(100);
  sender.Send(std::string(100, 'a'));
  sender.Flush();
  EXPECT_EQ(receiver.Receive<std::string>(), std::nullopt);
  EXPECT_TRUE(receiver.ended());
}

}  // namespace
}  // namespace cistern
