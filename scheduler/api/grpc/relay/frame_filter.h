#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "common/http2_frame.h"
#include "common/os/awake_clock.h"
#include "scheduler/api/grpc/relay/upload.h"

namespace cistern::grpc_api {

// The metadata that the filter adds to each call, by which the call finds its Upload. A
// connection's id is random and is never sent to a client, so none can name another's stream.
struct StreamTag {
  static constexpr std::string_view kName = "cistern-stream";
  static constexpr int64_t kMaxMetadataBytes = 80;  // As HTTP/2 counts it.

  uint64_t connection = 0;
  uint32_t stream = 0;

  std::string Format() const;
  static std::optional<StreamTag> Parse(std::string_view text);
};

// Stands between one client and the gRPC library, which cannot bound what a client makes it hold:
// it buffers a message or a header of any size. So the filter keeps the messages back, in Uploads,
// and does their flow control. The library gets only whole, small frames, and new calls only as
// fast as it hands them over. Whatever it sends goes through unchanged.
//
// It does no I/O. Not thread-safe.
class FrameFilter {
 public:
  // What the filters of one server share.
  struct Shared {
    AwakeClock clock;
    int num_unadmitted = 0;  // Streams that the library has, and whose calls have no slot yet.
    int num_overdrafts = 0;  // See CallsForOverdrafts.
    // The limit on inference calls, less the calls that are open. The dispatcher sets it.
    int num_free_slots = 0;
  };

  // `wake` asks for FromClient and to_client to be called again soon.
  FrameFilter(uint64_t connection_id, Shared& shared, std::function<void()> wake);
  FrameFilter(const FrameFilter&) = delete;
  FrameFilter& operator=(const FrameFilter&) = delete;
  ~FrameFilter();

  // Takes what it can of `input`. Offer the rest again later, and read no more until it is taken.
  void FromClient(std::string_view& input);
  void FromLibrary(std::string_view input);

  // The caller erases what it has sent of each.
  std::string& to_client();
  std::string& to_library() { return to_library_; }

  // Tells the client that it may send later calls again on a new connection.
  void GoAway();

  // Null if the stream has closed, or its call has already been admitted.
  std::shared_ptr<Upload> FindUnadmitted(uint32_t stream) const;
  void Admit(uint32_t stream);

  bool started() const { return started_; }  // The client's input must wait until this is true.
  bool has_preface() const { return preface_due_.empty(); }
  bool failed() const { return failed_; }  // The client has broken a rule, or a limit.
  bool has_streams() const { return !uploads_.empty(); }
  bool has_unadmitted() const { return !unadmitted_.empty(); }
  size_t held_bytes() const { return held_.size() + to_client_.size() + to_library_.size(); }

  // How many of the client's next bytes are sure to be taken at once.
  size_t message_bytes_due() const;

  // When the connection last had work for the server, or input for a call. Unset while it has work.
  std::optional<Clock::time_point> idle_since() const;

 private:
  // Filler is whatever a client sends besides messages and headers. It may be this far ahead of the
  // useful bytes that the connection has carried.
  static constexpr int64_t kMaxFillerBytes = 256 * kKiB;

  bool Step(std::string_view& input);
  bool BeginFrame();
  size_t TakeData(std::string_view piece);
  bool Overdraw(Upload& upload, size_t size);
  void EndFrame();
  void EndData();
  void EndHeaders();
  void OpenStream();
  void RefuseHeaders();
  void ResetStream();
  void PassOnControlFrame();
  void NoteLibraryFrame();
  bool CanInsertFrame() const;
  void SendWindowUpdates();
  void Forget(uint32_t stream);
  Upload* OpenUpload(uint32_t stream) const;
  void AddCredit(int64_t bytes);

  const uint64_t connection_id_;
  Shared& shared_;
  const std::function<void()> wake_;

  std::string_view preface_due_ = kClientPreface;
  FrameSplitter client_;
  bool frame_begun_ = false;
  size_t padding_bytes_ = 0;
  std::string held_;                        // A header block, or another frame's payload.
  std::optional<FrameHeader> block_start_;  // Set while a header block is coming.
  int64_t block_wire_bytes_ = 0;
  std::string to_library_{kClientPreface};

  FrameSplitter library_;
  bool library_in_block_ = false;
  std::string to_client_;
  std::map<uint32_t, int64_t> window_owed_;  // By stream. 0 is the connection.

  std::map<uint32_t, std::shared_ptr<Upload>> uploads_;  // By stream.
  std::set<uint32_t> unadmitted_;
  std::shared_ptr<std::list<Upload*>> large_uploads_ = std::make_shared<std::list<Upload*>>();
  std::weak_ptr<void> overdraft_;
  uint32_t last_stream_ = 0;
  Clock::time_point last_closed_;

  int64_t credit_bytes_ = kMaxFillerBytes;  // How much filler it may still send.
  int64_t data_bytes_ = 0;                  // Since the connection's window was last topped up.
  int64_t overdrawn_bytes_ = 0;
  int num_unanswered_ = 0;  // Pings and settings.
  bool started_ = false;
  bool acknowledged_ = false;
  bool failed_ = false;
};

}  // namespace cistern::grpc_api
