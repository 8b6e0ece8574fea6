#include "worker/service/worker_flags.h"

#include <absl/strings/numbers.h>

#include <map>

#include "common/rpc/worker_address.h"

namespace cistern {

const std::string_view kWorkerUsage = R"(Usage: cistern-worker --listen ADDRESS [FLAGS...]
       cistern-worker --ping PORT [--ping PORT...]
       cistern-worker --version

Holds one rank of a model and computes its steps, for one scheduler at a time. `cistern serve`
starts its own workers, unless --workers names some.

  --listen ADDRESS           HOST:PORT or unix:PATH. TCP needs a token, TLS or both.
  --token-file FILE          The token that a scheduler must show.
  --tls-cert FILE, --tls-key FILE, --tls-client-ca FILE
                             Mutual TLS: the last must have signed the scheduler's certificate.
  --model FOLDER             The model's folder on this host [the same as the scheduler's]
  --collective-host HOST     Where the other ranks reach this one [where the scheduler does]
  --scheduler-timeout SECONDS
                             How long a scheduler may be silent before it is dropped [20]
  --gpu N                    For cistern-worker-cuda: which of the visible GPUs to use [0]
  --probe                    For cistern-worker-cuda: describe that GPU, and exit.
  --ping PORT                Exit with 0 if the worker on that port of 127.0.0.1 is running and not
                             frozen. For a liveness probe.
)";

namespace {

absl::Status SetFlag(const std::string& name, const std::string& value, WorkerFlags& flags) {
  const std::map<std::string_view, std::string*> texts = {
      {"--listen", &flags.listen},
      {"--token-file", &flags.credential_files.token},
      {"--tls-cert", &flags.credential_files.certificate},
      {"--tls-key", &flags.credential_files.key},
      {"--tls-client-ca", &flags.credential_files.peer_ca},
      {"--model", &flags.model_dir},
      {"--collective-host", &flags.collective_host}};
  if (const auto text = texts.find(name); text != texts.end()) {
    if (value.empty()) return Invalid("{} needs a value", name);
    *text->second = value;
  } else if (name == "--gpu") {
    if (!absl::SimpleAtoi(value, &flags.gpu) || flags.gpu < 0) {
      return Invalid("--gpu takes a number from 0");
    }
  } else if (name == "--ping") {
    int port = 0;
    if (!absl::SimpleAtoi(value, &port) || port < 1 || port > UINT16_MAX) {
      return Invalid("--ping takes a port from 1 to {}", UINT16_MAX);
    }
    flags.ping_ports.push_back(static_cast<uint16_t>(port));
  } else if (name == "--scheduler-timeout") {
    double seconds = 0;
    if (!absl::SimpleAtod(value, &seconds) || !(seconds >= 0.1 && seconds <= 86400)) {
      return Invalid("--scheduler-timeout takes from 0.1 to 86400 seconds");
    }
    flags.scheduler_timeout = std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000));
  } else {
    return Invalid("there is no flag {}", name);
  }
  return absl::OkStatus();
}

absl::Status CheckListening(const WorkerFlags& flags) {
  const WorkerCredentials& files = flags.credential_files;
  if (files.key.empty() == files.uses_tls() || files.peer_ca.empty() == files.uses_tls()) {
    return Invalid("--tls-cert, --tls-key and --tls-client-ca go together");
  }
  if (IsUnixAddress(flags.listen)) return absl::OkStatus();
  if (!HostOf(flags.listen)) return Invalid("--listen takes HOST:PORT or unix:PATH");
  if (files.empty()) {
    return Invalid(
        "--listen on TCP needs --token-file, or --tls-cert, --tls-key and --tls-client-ca");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WorkerFlags> ParseWorkerFlags(std::span<char* const> argv) {
  WorkerFlags flags;
  for (size_t i = 1; i < argv.size(); ++i) {
    const std::string word = argv[i];
    if (word == "--help" || word == "-h") {
      flags.help = true;
    } else if (word == "--version") {
      flags.version = true;
    } else if (word == "--probe") {
      flags.probe = true;
    } else if (const size_t equals = word.find('='); equals != std::string::npos) {
      RETURN_IF_ERROR(SetFlag(word.substr(0, equals), word.substr(equals + 1), flags));
    } else {
      RETURN_IF_ERROR(SetFlag(word, ++i < argv.size() ? argv[i] : "", flags));
    }
  }
  const bool serves = !flags.help && !flags.version && !flags.probe && flags.ping_ports.empty();
  if (serves) RETURN_IF_ERROR(CheckListening(flags));
  return flags;
}

}  // namespace cistern
