#include "scheduler/api/grpc/relay/frame_filter.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <grpc/status.h>

#include <algorithm>
#include <utility>

namespace cistern::grpc_api {
namespace {

// Each stream's window bounds what is held, so the connection's window can be too large to matter.
constexpr int64_t kConnectionWindowBytes = 1 << 29;

// What a client may send in all before it has read our settings.
constexpr int64_t kDefaultWindowBytes = 65535;

constexpr size_t kMaxControlFrameBytes = kKiB;

// The library queues an answer to each ping and each change of settings, read or not.
constexpr int kMaxUnanswered = 32;

// A client may answer a small reply with window updates that are larger than it.
constexpr int64_t kCreditPerReplyByte = 4;

constexpr size_t kPriorityBytes = 5;

bool CarriesHeaders(FrameType type) {
  return type == FrameType::kHeaders || type == FrameType::kContinuation;
}

bool IsPassedOn(FrameType type) {
  return type == FrameType::kResetStream || type == FrameType::kSettings ||
         type == FrameType::kPing || type == FrameType::kGoAway || type == FrameType::kWindowUpdate;
}

// HPACK's literal that changes no table (RFC 7541, section 6.2.2), for texts under 127 bytes.
std::string LiteralField(std::string_view name, std::string_view value) {
  std::string field(1, '\0');
  for (const std::string_view text : {name, value}) {
    field += static_cast<char>(text.size());
    field += text;
  }
  return field;
}

}  // namespace

std::string StreamTag::Format() const { return fmt::format("{}-{}", connection, stream); }

std::optional<StreamTag> StreamTag::Parse(std::string_view text) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(std::string(text), '-');
  StreamTag tag;
  if (!absl::SimpleAtoi(parts.first, &tag.connection) ||
      !absl::SimpleAtoi(parts.second, &tag.stream)) {
    return std::nullopt;
  }
  return tag;
}

FrameFilter::FrameFilter(uint64_t connection_id, Shared& shared, std::function<void()> wake)
    : connection_id_(connection_id),
      shared_(shared),
      wake_(std::move(wake)),
      last_closed_(shared.clock.Now()) {}

FrameFilter::~FrameFilter() {
  while (!uploads_.empty()) Forget(uploads_.begin()->first);
}

void FrameFilter::FromClient(std::string_view& input) {
  const std::string_view preface = input.substr(0, preface_due_.size());
  if (!preface_due_.starts_with(preface)) failed_ = true;
  preface_due_.remove_prefix(preface.size());
  input.remove_prefix(preface.size());
  while (!failed_ && Step(input)) {
  }
}

// False if it needs more input, or must wait.
bool FrameFilter::Step(std::string_view& input) {
  if (!frame_begun_ && !(client_.ReadHeader(input) && BeginFrame())) return false;
  frame_begun_ = true;
  const FrameType type = client_.header().type;
  const std::string_view piece = input.substr(0, client_.bytes_due());
  const size_t size = type == FrameType::kData && !piece.empty() ? TakeData(piece) : piece.size();
  if (CarriesHeaders(type) || IsPassedOn(type)) held_ += piece;
  if (!client_.Skip(input, size)) return size > 0;
  frame_begun_ = false;
  EndFrame();
  return true;
}

// Checks all that a frame's header shows. False if the frame must wait, or is refused.
bool FrameFilter::BeginFrame() {
  const FrameHeader& header = client_.header();
  const size_t size = client_.payload_bytes();
  if (header.type == FrameType::kHeaders && !block_start_) {
    if (has_unadmitted() && shared_.num_unadmitted >= kMaxUnadmittedCalls) return false;
    // A gRPC client sends no trailers, so this must be a new stream.
    if (header.stream <= last_stream_ || header.stream % 2 == 0) failed_ = true;
    block_start_ = header;
    block_wire_bytes_ = 0;
  } else if (block_start_) {
    if (header.type != FrameType::kContinuation || header.stream != block_start_->stream) {
      failed_ = true;
    }
  } else if (header.type == FrameType::kContinuation || header.type == FrameType::kPushPromise) {
    failed_ = true;
  }

  if (CarriesHeaders(header.type)) {
    block_wire_bytes_ += static_cast<int64_t>(kFrameHeaderBytes + size);
  }
  if (!failed_ && block_wire_bytes_ > kMaxMetadataBytes) RefuseHeaders();
  if (IsPassedOn(header.type) && size > kMaxControlFrameBytes) failed_ = true;
  const bool is_useful = header.type == FrameType::kData || CarriesHeaders(header.type);
  const auto bytes = static_cast<int64_t>(size);
  AddCredit((is_useful ? bytes : -bytes) - static_cast<int64_t>(kFrameHeaderBytes));
  padding_bytes_ = 0;
  return !failed_;
}

// Returns how much of the piece it took. What comes for a closed stream is dropped.
size_t FrameFilter::TakeData(std::string_view piece) {
  const FrameHeader& header = client_.header();
  if (header.has(kPaddedFlag) && client_.bytes_due() == client_.payload_bytes()) {
    padding_bytes_ = static_cast<uint8_t>(piece.front());
    if (padding_bytes_ >= client_.payload_bytes()) failed_ = true;
    const auto bytes = static_cast<int64_t>(padding_bytes_) + 1;
    AddCredit(-2 * bytes);  // These bytes were counted as useful, but are filler.
    if (OpenUpload(header.stream) != nullptr) window_owed_[header.stream] += bytes;
    return 1;
  }
  Upload* const upload = OpenUpload(header.stream);
  if (upload == nullptr || client_.bytes_due() <= padding_bytes_) return piece.size();
  piece = piece.substr(0, client_.bytes_due() - padding_bytes_);
  if (upload->window_bytes > 0) {
    piece = piece.substr(0, upload->window_bytes);
    // Most messages come in one piece. For the rest, the buffer grows only once.
    if (!upload->bytes.empty()) upload->Reserve(upload->bytes.size() + upload->window_bytes);
  } else if (!Overdraw(*upload, piece.size())) {
    return 0;
  }
  upload->bytes += piece;
  upload->window_bytes -= std::ssize(piece);
  upload->Notify();
  return piece.size();
}

// Many clients start to send before they have read our settings, with HTTP/2's default window.
// Pausing the connection is the last resort, because the rest of a message that has already been
// charged may be queued behind these bytes.
bool FrameFilter::Overdraw(Upload& upload, size_t size) {
  upload.overdraft = overdraft_.lock();
  if (!upload.overdraft) {
    if (CallsForOverdrafts(shared_.num_overdrafts + 1) > shared_.num_free_slots) return false;
    ++shared_.num_overdrafts;
    upload.overdraft.reset(&shared_.num_overdrafts, [](int* count) { --*count; });
    overdraft_ = upload.overdraft;
  }
  overdrawn_bytes_ += static_cast<int64_t>(size);
  if (overdrawn_bytes_ > kDefaultWindowBytes) failed_ = true;
  upload.Reserve(upload.bytes.size() + size);
  return !failed_;
}

void FrameFilter::EndFrame() {
  const FrameType type = client_.header().type;
  if (type == FrameType::kData) {
    EndData();
  } else if (CarriesHeaders(type)) {
    EndHeaders();
  } else if (type == FrameType::kResetStream) {
    ResetStream();
  } else if (IsPassedOn(type)) {
    PassOnControlFrame();
  }
  if (!block_start_) std::string().swap(held_);
}

void FrameFilter::EndData() {
  data_bytes_ += static_cast<int64_t>(client_.payload_bytes());
  if (data_bytes_ >= kConnectionWindowBytes / 2) window_owed_[0] += std::exchange(data_bytes_, 0);
  const FrameHeader& header = client_.header();
  if (!header.has(kEndStreamFlag) || !uploads_.contains(header.stream)) return;
  Upload& upload = *uploads_.at(header.stream);
  if (std::exchange(upload.ended, true)) return;
  AppendFrame({FrameType::kData, kEndStreamFlag, header.stream}, "", to_library_);
  upload.Notify();
}

void FrameFilter::EndHeaders() {
  const FrameHeader& header = client_.header();
  if (header.type == FrameType::kHeaders) {
    const bool padded = header.has(kPaddedFlag);
    const size_t before = (padded ? 1 : 0) + (header.has(kPriorityFlag) ? kPriorityBytes : 0);
    const size_t after = padded && !held_.empty() ? static_cast<uint8_t>(held_.front()) : 0;
    if (before + after > held_.size()) {
      failed_ = true;
      return;
    }
    held_.resize(held_.size() - after);
    held_.erase(0, before);
  }
  if (header.has(kEndHeadersFlag)) OpenStream();
}

void FrameFilter::OpenStream() {
  const FrameHeader start = *std::exchange(block_start_, std::nullopt);
  const uint32_t stream = last_stream_ = start.stream;
  held_ += LiteralField(StreamTag::kName, StreamTag{connection_id_, stream}.Format());
  const auto flags = static_cast<uint8_t>(kEndHeadersFlag | (start.flags & kEndStreamFlag));
  AppendFrame({FrameType::kHeaders, flags, stream}, held_, to_library_);

  const auto upload = std::make_shared<Upload>();
  upload->header_bytes = block_wire_bytes_;
  upload->ended = start.has(kEndStreamFlag);
  upload->idle_since = shared_.clock.Now();
  upload->large_uploads = large_uploads_;
  upload->send_window = [this, stream](int64_t bytes) {
    window_owed_[stream] += bytes;
    wake_();
  };
  uploads_.emplace(stream, upload);
  unadmitted_.insert(stream);
  ++shared_.num_unadmitted;
}

// The connection cannot go on, as headers that are skipped leave HPACK's tables out of step.
void FrameFilter::RefuseHeaders() {
  failed_ = true;
  if (!CanInsertFrame()) return;
  const std::string message =
      fmt::format("the metadata is larger than {} bytes", kMaxMetadataBytes);
  AppendFrame({FrameType::kHeaders, kEndHeadersFlag | kEndStreamFlag, client_.header().stream},
              LiteralField(":status", "200") + LiteralField("content-type", "application/grpc") +
                  LiteralField("grpc-status", std::to_string(GRPC_STATUS_RESOURCE_EXHAUSTED)) +
                  LiteralField("grpc-message", message),
              to_client_);
}

// The library would keep a call that was reset before the dispatcher had seen it, and we could not
// count it. So such a call is allowed to arrive, and is refused then.
void FrameFilter::ResetStream() {
  const uint32_t stream = client_.header().stream;
  if (unadmitted_.contains(stream)) {
    uploads_.at(stream)->Cancel();
  } else if (uploads_.contains(stream)) {
    AppendFrame(client_.header(), held_, to_library_);
    Forget(stream);
  }
}

void FrameFilter::PassOnControlFrame() {
  const FrameHeader& header = client_.header();
  if (header.type == FrameType::kSettings || header.type == FrameType::kPing) {
    if (!header.has(kAckFlag)) {
      if (++num_unanswered_ > kMaxUnanswered) failed_ = true;
    } else if (header.type == FrameType::kSettings && !std::exchange(acknowledged_, true)) {
      return;  // NoteLibraryFrame has already sent the acknowledgement.
    }
  }
  AppendFrame(header, held_, to_library_);
}

void FrameFilter::FromLibrary(std::string_view input) {
  while (!input.empty()) {
    const std::string_view before = input;
    const bool ends = library_.ReadHeader(input) &&
                      library_.Skip(input, std::min(input.size(), library_.bytes_due()));
    to_client_ += before.substr(0, before.size() - input.size());
    if (ends) NoteLibraryFrame();
  }
}

// For a frame that has just ended.
void FrameFilter::NoteLibraryFrame() {
  const FrameHeader& header = library_.header();
  const auto bytes = static_cast<int64_t>(kFrameHeaderBytes + library_.payload_bytes());
  if (header.type == FrameType::kData || CarriesHeaders(header.type)) {
    AddCredit(kCreditPerReplyByte * bytes);
  }
  if (header.type == FrameType::kData && uploads_.contains(header.stream)) {
    uploads_.at(header.stream)->reply_bytes_taken += bytes;
  }
  if (CarriesHeaders(header.type)) library_in_block_ = !header.has(kEndHeadersFlag);
  if (header.type == FrameType::kResetStream ||
      (header.type == FrameType::kHeaders && header.has(kEndStreamFlag))) {
    Forget(header.stream);
  }
  if (header.type == FrameType::kPing) AddCredit(bytes);
  if (header.type == FrameType::kPing || header.type == FrameType::kSettings) {
    if (header.has(kAckFlag)) --num_unanswered_;
  }
  if (header.type == FrameType::kSettings && !std::exchange(started_, true)) {
    // The library applies its limits only once they are acknowledged, which a client could put off.
    AppendFrame({FrameType::kSettings, kAckFlag}, "", to_library_);
    window_owed_[0] = kConnectionWindowBytes;
  }
  SendWindowUpdates();
}

std::string& FrameFilter::to_client() {
  SendWindowUpdates();
  return to_client_;
}

// Whether a frame of our own may follow what the library has sent so far.
bool FrameFilter::CanInsertFrame() const {
  return started_ && library_.between_frames() && !library_in_block_;
}

void FrameFilter::SendWindowUpdates() {
  if (!CanInsertFrame()) return;
  while (!window_owed_.empty() && std::ssize(to_client_) < kSocketReadBytes) {
    const auto [stream, bytes] = *window_owed_.begin();
    window_owed_.erase(stream);
    AppendFrame({FrameType::kWindowUpdate, 0, stream}, ToBigEndian(static_cast<uint32_t>(bytes)),
                to_client_);
  }
}

void FrameFilter::GoAway() {
  if (!CanInsertFrame()) return;
  constexpr uint32_t kNoError = 0;
  AppendFrame({FrameType::kGoAway}, ToBigEndian(last_stream_) + ToBigEndian(kNoError), to_client_);
}

std::shared_ptr<Upload> FrameFilter::FindUnadmitted(uint32_t stream) const {
  return unadmitted_.contains(stream) ? uploads_.at(stream) : nullptr;
}

void FrameFilter::Admit(uint32_t stream) {
  shared_.num_unadmitted -= static_cast<int>(unadmitted_.erase(stream));
  if (!client_.between_frames()) wake_();
}

size_t FrameFilter::message_bytes_due() const {
  if (!frame_begun_ || client_.header().type != FrameType::kData) return 0;
  const Upload* const upload = OpenUpload(client_.header().stream);
  if (upload == nullptr) return client_.bytes_due();
  return std::min<size_t>(client_.bytes_due(), std::max<int64_t>(upload->window_bytes, 0));
}

std::optional<Clock::time_point> FrameFilter::idle_since() const {
  Clock::time_point latest = last_closed_;
  for (const auto& [stream, upload] : uploads_) {
    if (!upload->idle_since) return std::nullopt;
    latest = std::max(latest, *upload->idle_since);
  }
  return latest;
}

void FrameFilter::Forget(uint32_t stream) {
  const auto entry = uploads_.extract(stream);
  if (!entry) return;
  entry.mapped()->send_window = nullptr;
  window_owed_.erase(stream);
  shared_.num_unadmitted -= static_cast<int>(unadmitted_.erase(stream));
  last_closed_ = shared_.clock.Now();
}

// Null unless the client may still send on the stream.
Upload* FrameFilter::OpenUpload(uint32_t stream) const {
  const auto found = uploads_.find(stream);
  if (found == uploads_.end() || found->second->ended || found->second->cancelled) return nullptr;
  return found->second.get();
}

void FrameFilter::AddCredit(int64_t bytes) {
  credit_bytes_ = std::min(credit_bytes_ + bytes, kMaxFillerBytes);
  if (credit_bytes_ < 0) failed_ = true;
}

}  // namespace cistern::grpc_api
