#include "scheduler/api/grpc/read_gate.h"

#include <algorithm>
#include <utility>

#include "scheduler/api/grpc/grpc_memory.h"

namespace cistern::grpc_api {
namespace {

// For what else a connection carries: its framing, calls that gRPC has yet to announce, and up to
// 1 MiB that was already on its way when the read before was cut off.
constexpr int64_t kInferenceSlackBytes = kMiB + 256 * kKiB;
constexpr int64_t kControlSlackBytes = 32 * kKiB;

// TLS adds up to 29 bytes to each record, which is this share of one of 4 KiB.
constexpr int64_t kBytesPerTlsByte = 128;

}  // namespace

void ReadGate::NoteCall(const void* connection) {
  const auto line = lines_.find(connection);
  if (line != lines_.end()) line->second.bytes_explained += kStreamWindowBytes;
}

void ReadGate::Enter(Reader& reader) {
  if (reader.lane() == Lane::kControl) {
    control_.push_back(&reader);
    StartControlReads();
    return;
  }
  Line& line = lines_[reader.connection()];
  line.inference.push_back(&reader);
  if (line.inference.size() == 1) AwaitCharge(line);
}

void ReadGate::Leave(Reader& reader, int64_t message_bytes) {
  if (control_.remove(&reader) > 0) return;
  Line& line = lines_.at(reader.connection());
  if (const auto read = line.reads.extract(&reader)) {
    --(reader.lane() == Lane::kInference ? num_inference_reads_ : num_control_reads_);
    const bool lost_part = message_bytes == 0 && reader.lane() == Lane::kInference;
    line.bytes_explained +=
        lost_part ? Progress(line, read.mapped(), reader.ConnectionBytesRead()) : message_bytes;
  }
  if (reader.lane() == Lane::kInference) {
    const bool was_first = line.inference.front() == &reader;
    line.inference.erase(std::ranges::find(line.inference, &reader));
    if (was_first) line.waiter = {};
    if (was_first && !line.inference.empty()) AwaitCharge(line);
  }
  if (line.inference.empty() && line.reads.empty()) lines_.erase(reader.connection());
  StartControlReads();
}

void ReadGate::Check(Clock::time_point now) {
  for (const auto& [connection, line] : lines_) {
    if (line.reads.empty()) continue;
    const int64_t bytes_read = line.reads.begin()->first->ConnectionBytesRead();
    for (const auto& [reader, read] : line.reads) {
      const absl::Status verdict = Judge(line, reader->lane(), read, bytes_read, now);
      if (!verdict.ok()) reader->Cut(verdict);
    }
  }
}

absl::Status ReadGate::CheckSize(Lane lane, int64_t message_bytes) const {
  const int64_t limit =
      lane == Lane::kInference ? limits_.max_request_bytes : kMaxControlMessageBytes;
  if (message_bytes <= limit) return absl::OkStatus();
  return absl::OutOfRangeError(fmt::format("the message is larger than {} bytes", limit));
}

void ReadGate::AwaitCharge(Line& line) {
  Reader& reader = *line.inference.front();
  line.waiter = bodies_.ChargeWhenFree(
      limits_.max_request_bytes, [this, &reader, mailbox = reader.mailbox()](Charge charge) {
        mailbox.Deliver(std::move(charge),
                        [this, &reader](Charge granted) { Start(reader, std::move(granted)); });
      });
}

void ReadGate::StartControlReads() {
  for (; !control_.empty() && num_control_reads_ < kMaxControlReads; control_.pop_front()) {
    Start(*control_.front(), Charge());
  }
}

void ReadGate::Start(Reader& reader, Charge charge) {
  Line& line = lines_[reader.connection()];
  line.reads[&reader] = {Clock::now(), reader.ConnectionBytesRead(), line.bytes_explained};
  ++(reader.lane() == Lane::kInference ? num_inference_reads_ : num_control_reads_);
  reader.StartRead(std::move(charge));
}

absl::Status ReadGate::Judge(const Line& line, Lane lane, const Read& read, int64_t bytes_read,
                             Clock::time_point now) const {
  int64_t slack_bytes = kInferenceSlackBytes;
  if (lane == Lane::kControl) {
    slack_bytes = kControlSlackBytes + std::ssize(line.inference) * kStreamWindowBytes;
    if (!line.inference.empty() && line.reads.contains(line.inference.front())) {
      slack_bytes += limits_.max_request_bytes + kInferenceSlackBytes;
    }
  }
  if (limits_.tls) slack_bytes += (bytes_read - read.bytes_read_before) / kBytesPerTlsByte;
  RETURN_IF_ERROR(CheckSize(lane, Progress(line, read, bytes_read) - slack_bytes));

  Clock::duration allowed = limits_.stall_timeout;
  if (IsCrowded(line, lane)) {
    const std::chrono::milliseconds earned(1000 * (bytes_read - read.bytes_read_before) /
                                           kCrowdedBytesPerSecond);
    allowed = std::min<Clock::duration>(
        allowed, lane == Lane::kControl ? kCrowdedControlGrace : kCrowdedGrace + earned);
  }
  if (now - read.started <= allowed) return absl::OkStatus();
  return absl::DeadlineExceededError("the request was sent too slowly");
}

bool ReadGate::IsCrowded(const Line& line, Lane lane) const {
  if (lane == Lane::kControl) return !control_.empty();
  // HTTP waits for the same budget, out of sight.
  return line.inference.size() > 1 ||
         bodies_.total_bytes() - bodies_.used_bytes() < limits_.max_request_bytes;
}

int64_t ReadGate::Progress(const Line& line, const Read& read, int64_t bytes_read) {
  const int64_t explained = line.bytes_explained - read.bytes_explained_before;
  return std::max<int64_t>(0, bytes_read - read.bytes_read_before - explained);
}

}  // namespace cistern::grpc_api
