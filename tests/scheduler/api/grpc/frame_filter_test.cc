#include "scheduler/api/grpc/relay/frame_filter.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <list>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "scheduler/api/grpc/message_reader.h"
#include "scheduler/engine/request/request_memory.h"

namespace cistern::grpc_api {
namespace {

using testing::ElementsAre;
using Outline = std::tuple<FrameType, uint32_t>;  // With the stream.

std::string Frame(FrameType type, uint8_t flags, uint32_t stream, std::string_view payload = "") {
  std::string frame;
  AppendFrame({type, flags, stream}, payload, frame);
  return frame;
}

std::string Headers(uint32_t stream) {
  return Frame(FrameType::kHeaders, kEndHeadersFlag, stream, "\x83");
}

// Empties `bytes`.
std::vector<Outline> TakeFrames(std::string& bytes) {
  std::vector<Outline> frames;
  FrameSplitter splitter;
  for (std::string_view rest = bytes; splitter.ReadHeader(rest);) {
    frames.emplace_back(splitter.header().type, splitter.header().stream);
    splitter.Skip(rest, splitter.bytes_due());
  }
  bytes.clear();
  return frames;
}

// A filter whose connection has been set up.
struct Peer {
  explicit Peer(FrameFilter::Shared& shared) : filter(1, shared, [] {}) {
    filter.FromLibrary(Frame(FrameType::kSettings, 0, 0));
    Send(std::string(kClientPreface));
    filter.to_library().clear();
    filter.to_client().clear();
  }

  // Whether all that has been sent so far was taken.
  bool Send(const std::string& bytes) {
    unsent += bytes;
    std::string_view input = unsent;
    filter.FromClient(input);
    unsent = std::string(input);
    return unsent.empty();
  }

  std::shared_ptr<Upload> Open(uint32_t stream) {
    Send(Headers(stream));
    std::shared_ptr<Upload> upload = filter.FindUnadmitted(stream);
    filter.Admit(stream);
    return upload;
  }

  FrameFilter filter;
  std::string unsent;
};

TEST(FrameFilter, AWindowUpdateWaitsForTheEndOfTheLibrarysFrame) {
  FrameFilter::Shared shared;
  Peer peer(shared);
  const std::shared_ptr<Upload> upload = peer.Open(1);
  const std::string reply = Frame(FrameType::kData, 0, 1, "abcdef");
  peer.filter.FromLibrary(reply.substr(0, 11));
  upload->AllowUpTo(kMiB);
  EXPECT_EQ(peer.filter.to_client(), reply.substr(0, 11));
  peer.filter.FromLibrary(reply.substr(11));
  EXPECT_EQ(peer.filter.to_client(),
            reply + Frame(FrameType::kWindowUpdate, 0, 1, ToBigEndian(kMiB - kStreamWindowBytes)));
}

TEST(FrameFilter, NewCallsWaitForEarlierOnesEvenIfResetButAnotherConnectionGetsOne) {
  FrameFilter::Shared shared;
  Peer flood(shared);
  for (uint32_t stream = 1; stream < 200; stream += 2) {
    flood.Send(Headers(stream) + Frame(FrameType::kResetStream, 0, stream, ToBigEndian(8)));
  }
  EXPECT_EQ(TakeFrames(flood.filter.to_library()).size(), kMaxUnadmittedCalls);
  EXPECT_TRUE(Peer(shared).Send(Headers(1)));

  flood.filter.FromLibrary(Frame(FrameType::kHeaders, kEndHeadersFlag | kEndStreamFlag, 1));
  flood.Send("");
  EXPECT_THAT(TakeFrames(flood.filter.to_library()),
              ElementsAre(Outline(FrameType::kHeaders, 2 * kMaxUnadmittedCalls + 1)));
}

TEST(FrameFilter, AClientThatOutrunsEveryWindowOrItsAnswersFails) {
  const auto fails_after = [](const std::string& frame, int count) {
    FrameFilter::Shared shared;
    Peer peer(shared);
    peer.Open(1);
    for (int index = 0; index < count; ++index) peer.Send(frame);
    return peer.filter.failed();
  };
  const std::string data = Frame(FrameType::kData, 0, 1, std::string(kKiB, 'x'));
  const std::string ping = Frame(FrameType::kPing, 0, 0, "12345678");
  EXPECT_THAT((std::vector{fails_after(data, 63), fails_after(data, 70), fails_after(ping, 32),
                           fails_after(ping, 33), fails_after(Headers(1), 1)}),
              ElementsAre(false, true, false, true, true));
}

TEST(FrameFilter, EarlyBytesWaitOnlyWhenTheLimitOnCallsLeavesNoRoomForThem) {
  FrameFilter::Shared shared;
  shared.num_free_slots = 4;
  const std::string early = Headers(1) + Frame(FrameType::kData, 0, 1, std::string(9000, 'x'));
  std::list<Peer> peers;
  for (int count = 0; count < 10; ++count) EXPECT_TRUE(peers.emplace_back(shared).Send(early));
  EXPECT_FALSE(peers.emplace_back(shared).Send(early));
  peers.pop_front();
  EXPECT_TRUE(peers.back().Send(""));
}

class Readers : public testing::Test {
 protected:
  // Sends a message's prefix and `sent_bytes` of it, and starts to read it.
  MessageReader& Start(Peer& peer, uint32_t stream, int64_t size, int64_t sent_bytes) {
    Upload& upload = *uploads_.emplace_back(peer.Open(stream));
    peer.Send(Frame(FrameType::kData, 0, stream,
                    '\0' + ToBigEndian(size) + std::string(sent_bytes, 'x')));
    MessageReader& reader = *readers_.emplace_back(
        std::make_shared<MessageReader>(shared_, upload, CallKind::kInference));
    upload.on_change = [&reader] { reader.Advance(); };
    reader.Advance();
    for (const Inbox::Work& work : shared_.inbox->Take()) work();
    return reader;
  }

  void TearDown() override {
    for (const std::shared_ptr<Upload>& upload : uploads_) upload->on_change = nullptr;
  }

  const ServingLimits limits_;
  RequestMemory memory_{limits_};
  FrameFilter::Shared filters_;
  Peer first_{filters_};
  Peer second_{filters_};
  const MessageReader::Shared shared_{std::make_shared<Inbox>([] {}), memory_.bodies(), limits_,
                                      filters_.clock};
  std::vector<std::shared_ptr<Upload>> uploads_;
  std::vector<std::shared_ptr<MessageReader>> readers_;
};

TEST_F(Readers, AMessageIsChargedItsOwnSizeOnceItsFirstBytesHaveCome) {
  Start(first_, 1, kMiB, kFirstBodyBytes - 1);
  EXPECT_EQ(memory_.used_bytes(), 0);
  first_.Send(Frame(FrameType::kData, 0, 1, "x"));
  EXPECT_EQ(memory_.used_bytes(), kMiB);
}

TEST_F(Readers, AConnectionReadsOneLargeMessageAtATime) {
  Start(first_, 1, kMiB, kFirstBodyBytes);
  EXPECT_TRUE(Start(first_, 3, 3 * kMiB, kFirstBodyBytes).behind_another());
  Start(first_, 5, kSmallBodyBytes, kFirstBodyBytes);
  Start(second_, 1, 2 * kMiB, kFirstBodyBytes);
  EXPECT_EQ(memory_.used_bytes(), 3 * kMiB + kSmallBodyBytes);
  readers_.front().reset();
  EXPECT_EQ(memory_.used_bytes(), 5 * kMiB + kSmallBodyBytes);
}

TEST_F(Readers, WaitingForRoomDoesNotCountAgainstTheSender) {
  const MessageReader& reading = Start(first_, 1, kMiB, kFirstBodyBytes);
  const MessageReader& waiting = Start(first_, 3, kMiB, kFirstBodyBytes);
  const Clock::time_point now = filters_.clock.Now();
  EXPECT_TRUE(reading.CheckPace(now + limits_.stall_timeout / 2).ok());
  EXPECT_FALSE(reading.CheckPace(now + 2 * limits_.stall_timeout).ok());
  EXPECT_TRUE(waiting.CheckPace(now + 2 * limits_.stall_timeout).ok());
}

}  // namespace
}  // namespace cistern::grpc_api
