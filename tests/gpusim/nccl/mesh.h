#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace cistern::gpusim {

// Messages between the ranks of one machine, over abstract Unix sockets. No call blocks: each moves
// what it can, so a caller polls.
class Mesh {
 public:
  using Message = std::vector<std::byte>;

  // All ranks give the same name.
  Mesh(std::string name, int rank, int num_ranks);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  // To every rank, this one included.
  void Send(std::span<const std::byte> message);

  // The next message from each rank, once all have arrived and this rank's own has been sent.
  std::optional<std::vector<Message>> Receive();

  // Whether a rank hung up while a message to or from it was due.
  bool broken() const { return broken_; }

 private:
  struct Peer {
    int to = -1;  // Sockets, each used one way.
    int from = -1;
    Message outbox;
    Message inbox;
  };

  void Flush(int rank);
  void Accept();
  void Drain(Peer& peer);

  std::string name_;
  int rank_;
  int listener_;
  std::vector<int> strangers_;  // Accepted, and yet to say which rank they are.
  std::vector<Peer> peers_;
  bool broken_ = false;
};

}  // namespace cistern::gpusim
