// The worker over gRPC, and the program that serves it.
#include <gmock/gmock.h>
#include <grpcpp/create_channel.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <future>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cistern/worker/v1/worker.grpc.pb.h"
#include "common/rpc/grpc_status.h"
#include "common/rpc/model_fingerprint.h"
#include "common/rpc/worker_codec.h"
#include "tests/kernels/test_masks.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/test_worker.h"
#include "worker/service/cpu_device.h"
#include "worker/service/worker_server.h"

namespace cistern {
namespace {

namespace proto = worker::v1;
using Stub = proto::WorkerService::Stub;

class StepStream {
 public:
  StepStream(Stub& stub, uint64_t epoch) : epoch_(epoch) {
    context_.AddMetadata(kEpochHeader, std::to_string(epoch));
    stream_ = stub.Step(&context_);
  }
  StepStream(const StepStream&) = delete;
  StepStream& operator=(const StepStream&) = delete;
  ~StepStream() { context_.TryCancel(); }

  absl::Status Step(std::vector<Chunk> chunks) {
    Send(std::move(chunks));
    return Receive().status();
  }

  // A write that fails also fails the next read.
  void Send(const proto::StepRequest& request) { stream_->Write(request); }

  void Send(std::vector<Chunk> chunks) {
    proto::StepRequest request;
    ToProto({.epoch = epoch_, .step = ++last_sent_, .chunks = std::move(chunks)}, request);
    Send(request);
  }

  // For a step with one masked chunk.
  void AllowOnly(uint64_t step, TokenId token) {
    proto::StepRequest request;
    ToProto({epoch_, StepId(step), {MaskOf({token}, 300)}}, *request.mutable_masks());
    Send(request);
  }

  // The last token of the next reply.
  absl::StatusOr<TokenId> Receive() {
    proto::StepResponse response;
    if (!stream_->Read(&response) || response.failure_code() != 0) {
      absl::Status status = Close();
      EXPECT_EQ(MessageOf(status), response.failure());
      return status;
    }
    EXPECT_EQ(response.step(), (++last_answered_).value());
    return *response.tokens().rbegin();
  }

  void EndWrites() {
    if (!std::exchange(writes_ended_, true)) stream_->WritesDone();
  }

  absl::Status Close() {
    EndWrites();
    return FromGrpcStatus(stream_->Finish());
  }

 private:
  Epoch epoch_;
  StepId last_sent_;
  StepId last_answered_;
  bool writes_ended_ = false;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<proto::StepRequest, proto::StepResponse>> stream_;
};

class ServiceTest : public ::testing::Test {
 protected:
  ServiceTest() {
    MakeCheckpoint().Write(dir_.path());
    request_.set_protocol_version(kWorkerProtocolVersion);
    request_.set_model_dir(dir_.path());
    request_.set_model_fingerprint(*FingerprintOf(dir_.path(), *InspectModel(dir_.path())));
    ToProto(kMaskedCapacity, *request_.mutable_capacity());
  }

  // And connects. The other calls come from a scheduler with no name.
  absl::Status Initialize(uint64_t epoch, const std::string& scheduler = "") {
    grpc::ClientContext first;
    grpc::ClientContext second;
    first.AddMetadata(kSchedulerHeader, scheduler);
    second.AddMetadata(kSchedulerHeader, scheduler);
    request_.set_epoch(epoch);
    proto::InitializeResponse offered;
    RETURN_IF_ERROR(FromGrpcStatus(stub_->Initialize(&first, request_, &offered)));

    proto::ConnectRequest connect;
    connect.set_epoch(epoch);
    connect.add_offers(offered.offer());
    proto::ConnectResponse connected;
    return FromGrpcStatus(stub_->Connect(&second, connect, &connected));
  }

  std::future<absl::Status> StartRelease(uint64_t after_step) {
    return std::async(std::launch::async, [this, after_step] {
      proto::FinishAndReleaseRequest request;
      ToProto({Epoch(1), StepId(after_step), {SequenceId(1)}}, request);
      grpc::ClientContext context;
      proto::FinishAndReleaseResponse response;
      return FromGrpcStatus(stub_->FinishAndRelease(&context, request, &response));
    });
  }

  // A release that has had time to reach the worker, and has not been answered.
  std::future<absl::Status> ParkRelease(uint64_t after_step) {
    std::future<absl::Status> release = StartRelease(after_step);
    EXPECT_EQ(release.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    return release;
  }

  // Returns once the worker has begun a first step, whose masks have not been sent.
  void BeginMaskedStep(StepStream& stream) {
    stream.Send({Masked(FirstChunk(1, Prompt(5), {0}))});
    while (NumSequences() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  int NumSequences() {
    grpc::ClientContext context;
    proto::GetStateResponse response;
    EXPECT_TRUE(stub_->GetState(&context, {}, &response).ok());
    return response.num_sequences();
  }

  TempDir dir_;
  proto::InitializeRequest request_;
  std::string address_ = "unix:" + (dir_.path() / "worker.sock").string();
  Worker worker_{CpuDevice()};
  std::unique_ptr<WorkerServer> server_ =
      WorkerServer::Start({.address = address_}, worker_).value();
  std::unique_ptr<Stub> stub_ = proto::WorkerService::NewStub(
      grpc::CreateChannel(address_, grpc::InsecureChannelCredentials()));
};

TEST_F(ServiceTest, InitializeReportsTheCauseOfAFailure) {
  request_.set_protocol_version(kWorkerProtocolVersion + 1);
  EXPECT_THAT(Initialize(1), FailsWith("from the same release"));
  request_.set_protocol_version(kWorkerProtocolVersion);
  request_.set_rank(1);
  EXPECT_THAT(Initialize(1), FailsWith("no rank 1 of 1"));
  request_.set_rank(0);
  request_.set_model_fingerprint(request_.model_fingerprint() + 1);
  EXPECT_THAT(Initialize(1), FailsWith("is not the model that the scheduler has"));
  std::filesystem::resize_file(dir_.path() / "model.safetensors", 5000);
  EXPECT_THAT(Initialize(1), FailsWith("model.safetensors: cut short"));
}

TEST_F(ServiceTest, ReleaseThatOvertakesItsStepIsAnsweredAfterIt) {
  ASSERT_THAT(Initialize(1), IsOk());
  StepStream stream(*stub_, 1);
  std::future<absl::Status> release = ParkRelease(2);
  EXPECT_THAT(stream.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
  EXPECT_EQ(NumSequences(), 1);
  EXPECT_THAT(stream.Step({NextChunk(1, 5)}), IsOk());
  EXPECT_THAT(release.get(), IsOk());
  EXPECT_EQ(NumSequences(), 0);
  EXPECT_THAT(StartRelease(2).get(), IsOk());
}

TEST_F(ServiceTest, LostStreamDropsEverything) {
  ASSERT_THAT(Initialize(1), IsOk());
  std::future<absl::Status> release;
  {
    StepStream stream(*stub_, 1);
    ASSERT_THAT(stream.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
    release = ParkRelease(2);
  }
  EXPECT_THAT(release.get(), FailsWith("ended"));
  EXPECT_EQ(NumSequences(), 0);
}

TEST_F(ServiceTest, EndOfAnOldStreamSparesTheNewEpoch) {
  ASSERT_THAT(Initialize(1), IsOk());
  StepStream old_stream(*stub_, 1);
  ASSERT_THAT(old_stream.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
  ASSERT_THAT(Initialize(2), IsOk());
  StepStream stream(*stub_, 2);
  ASSERT_THAT(stream.Step({FirstChunk(2, Prompt(5), {0})}), IsOk());
  EXPECT_THAT(old_stream.Close(), IsOk());
  EXPECT_THAT(stream.Step({NextChunk(2, 5)}), IsOk());
}

TEST_F(ServiceTest, AnotherSchedulerWaitsItsTurnAndCountsItsOwnEpochs) {
  ASSERT_THAT(Initialize(5), IsOk());
  StepStream stream(*stub_, 5);
  ASSERT_THAT(stream.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
  request_.mutable_capacity()->set_num_blocks(kTestCapacity.num_blocks + 1);
  EXPECT_THAT(Initialize(6, "other"), FailsWith("serves another scheduler"));
  EXPECT_THAT(Initialize(4), FailsWith("epoch 4 is not after 5"));
  EXPECT_THAT(stream.Step({NextChunk(1, 5)}), IsOk());

  ASSERT_THAT(stream.Close(), IsOk());
  EXPECT_THAT(Initialize(1, "other"), IsOk());
  EXPECT_THAT(StartRelease(0).get(), FailsWith("serves another scheduler"));
}

TEST_F(ServiceTest, StepOverGrpcsDefaultLimitReachesTheWorkersOwnChecks) {
  ASSERT_THAT(Initialize(1), IsOk());
  Chunk chunk = FirstChunk(1, Prompt(5), {0});
  chunk.start->tokens.assign(500'000, -1);  // Ten bytes each.
  EXPECT_THAT(StepStream(*stub_, 1).Step({chunk}), FailsWith("length of the new sequences"));
}

TEST_F(ServiceTest, ShutdownEndsOpenCalls) {
  ASSERT_THAT(Initialize(1), IsOk());
  StepStream stream(*stub_, 1);
  std::future<absl::Status> release = ParkRelease(1);
  server_.reset();
  EXPECT_FALSE(release.get().ok());
  EXPECT_FALSE(stream.Close().ok());
}

TEST_F(ServiceTest, MasksMayComeBeforeOrAfterTheNextStep) {
  ASSERT_THAT(Initialize(1), IsOk());
  StepStream stream(*stub_, 1);
  BeginMaskedStep(stream);
  for (int step = 1; step <= 10; ++step) {
    if (step % 2 == 0) stream.AllowOnly(step, 20 * step);
    stream.Send({Masked(NextChunk(1, 4 + step))});
    if (step % 2 == 1) stream.AllowOnly(step, 20 * step);
    ASSERT_EQ(stream.Receive().value(), 20 * step);
  }
}

TEST_F(ServiceTest, StepWhoseMasksCanNoLongerComeFailsWithTheCause) {
  proto::StepRequest unknown_mask;
  unknown_mask.mutable_masks()->add_mask_numbers(1);
  proto::StepRequest other_epoch;
  ToProto({Epoch(99), StepId(1), {nullptr}}, *other_epoch.mutable_masks());
  const std::vector<std::pair<const char*, std::function<void(StepStream&)>>> cases = {
      {"the stream ended before its masks", &StepStream::EndWrites},
      {"there is no mask 1 of 0", [&](StepStream& stream) { stream.Send(unknown_mask); }},
      {"for epoch 99", [&](StepStream& stream) { stream.Send(other_epoch); }},
      {"step 2, which is not the next", [](StepStream& stream) { stream.AllowOnly(2, 7); }},
      {"step 3 came before the masks of step 1", [](StepStream& stream) {
         stream.Send({NextChunk(1, 5)});
         stream.Send({NextChunk(1, 6)});
       }}};
  for (uint64_t epoch = 1; const auto& [cause, go_wrong] : cases) {
    ASSERT_THAT(Initialize(epoch), IsOk());
    StepStream stream(*stub_, epoch++);
    BeginMaskedStep(stream);
    go_wrong(stream);
    EXPECT_THAT(stream.Receive(), FailsWith(cause));
    EXPECT_EQ(NumSequences(), 0);
  }
}

TEST_F(ServiceTest, NewEpochAndShutdownWakeAStepThatWaitsForMasks) {
  ASSERT_THAT(Initialize(1), IsOk());
  StepStream old_stream(*stub_, 1);
  BeginMaskedStep(old_stream);
  ASSERT_THAT(Initialize(2), IsOk());
  EXPECT_THAT(old_stream.Receive(), FailsWith("epoch 1 has ended"));
  StepStream stream(*stub_, 2);
  BeginMaskedStep(stream);
  server_.reset();
  EXPECT_EQ(worker_.GetState().num_sequences, 0);
}

TEST(MaskCodecTest, MaskThatChunksShareTravelsOnce) {
  const TokenMask shared = MaskOf({1, 299}, 300);
  const TokenMask own = MaskOf({64}, 300);
  proto::StepMasks message;
  ToProto({Epoch(1), StepId(1), {shared, nullptr, own, shared}}, message);
  EXPECT_EQ(message.masks_size(), 2);
  StepMasks decoded;
  ASSERT_THAT(FromProto(message, decoded), IsOk());
  using ::testing::Pointee;
  ASSERT_THAT(decoded.masks,
              ::testing::ElementsAre(Pointee(*shared), nullptr, Pointee(*own), Pointee(*shared)));
  EXPECT_EQ(decoded.masks[0], decoded.masks[3]);
}

pid_t SpawnWorker(std::string address) {
  std::string program = CISTERN_WORKER_PATH;
  std::string flag = "--listen";
  char* argv[] = {program.data(), flag.data(), address.data(), nullptr};
  pid_t pid = 0;
  EXPECT_EQ(posix_spawn(&pid, argv[0], nullptr, nullptr, argv, environ), 0);
  return pid;
}

int ExitStatusOf(pid_t pid) {
  int status = 0;
  waitpid(pid, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST(ProgramTest, ExitsCleanlyOnSigterm) {
  const TempDir dir;
  const std::filesystem::path socket = dir.path() / "worker.sock";
  const pid_t pid = SpawnWorker("unix:" + socket.string());
  ASSERT_GT(pid, 0);
  for (int tries = 0; tries < 6000 && !std::filesystem::exists(socket); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  EXPECT_TRUE(std::filesystem::exists(socket));
  kill(pid, SIGTERM);
  EXPECT_EQ(ExitStatusOf(pid), 0);
  EXPECT_FALSE(std::filesystem::exists(socket));
}

TEST(ProgramTest, AddressThatCannotBeUsedEndsIt) {
  const TempDir dir;
  EXPECT_EQ(ExitStatusOf(SpawnWorker("127.0.0.1:0")), 2);
  EXPECT_EQ(ExitStatusOf(SpawnWorker("unix:" + (dir.path() / "absent/worker.sock").string())), 1);
}

}  // namespace
}  // namespace cistern
