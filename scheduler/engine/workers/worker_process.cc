#include "scheduler/engine/workers/worker_process.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace cistern {
namespace {

namespace fs = std::filesystem;

// A socket's whole path has 107 bytes.
constexpr size_t kMaxTempPathBytes = 80;

// Makes the folder in the first temporary directory that is writable.
absl::StatusOr<fs::path> MakePrivateFolder() {
  std::error_code error;
  const fs::path chosen = fs::absolute(fs::temp_directory_path(error), error);
  absl::Status first_failure;
  for (const fs::path& parent : {chosen, fs::path("/tmp"), fs::path("/dev/shm")}) {
    if (parent.empty() || parent.native().size() > kMaxTempPathBytes) continue;
    std::string folder = parent / "cistern-XXXXXX";
    if (mkdtemp(folder.data()) != nullptr) return fs::path(folder);
    first_failure.Update(SystemError(errno, parent.string()));
  }
  return WithContext(first_failure,
                     "set TMPDIR to a folder in which a worker's socket can be made");
}

}  // namespace

fs::path WorkerProgram(DeviceKind device) {
  return ProgramBesideThisOne(device == DeviceKind::kCuda ? "cistern-worker-cuda"
                                                          : "cistern-worker");
}

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Start(DeviceKind device, int rank) {
  ASSIGN_OR_RETURN(fs::path folder, MakePrivateFolder());
  std::unique_ptr<WorkerProcess> worker(new WorkerProcess(std::move(folder)));
  const std::string address = "unix:" + worker->socket_path().string();
  std::vector<std::string> arguments = {WorkerProgram(device), "--listen", address};
  if (device == DeviceKind::kCuda)
    arguments.insert(arguments.end(), {"--gpu", std::to_string(rank)});
  ASSIGN_OR_RETURN(worker->child_, ChildProcess::Start(arguments));
  return worker;
}

WorkerProcess::~WorkerProcess() {
  child_.reset();
  if (socket_ >= 0) {
    close(socket_);
  } else {
    RemoveFolder();
  }
}

bool WorkerProcess::TakeSocket() {
  socket_ = open(socket_path().c_str(), O_PATH | O_CLOEXEC);
  if (socket_ >= 0) RemoveFolder();
  return socket_ >= 0;
}

void WorkerProcess::RemoveFolder() const {
  unlink(socket_path().c_str());
  rmdir(folder_.c_str());
}

}  // namespace cistern
