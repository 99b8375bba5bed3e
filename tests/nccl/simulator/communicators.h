// A communicator's ranks exchange messages, each of which is a file in $RIG_DIR.
#pragma once

#include <nccl.h>

#include <map>
#include <optional>
#include <string>

#include "simulator.h"

// NCCL's header declares this type and leaves it undefined: an ncclComm_t points to one.
struct ncclComm {
  std::string id;
  int rank;
  int size;

  // Every rank counts for itself, so operations pair up by their order alone, as in NCCL.
  long collectives = 0;
  long splits = 0;
  std::map<int, long> sends_to;
  std::map<int, long> receives_from;

  std::atomic<long> operations_running{0};
  std::atomic<bool> aborted{false};

  // The name of the message that `sender` posts for the `number`th operation on a topic.
  std::string message_name(const std::string& topic, long number, int sender) const;
  // Publishes a message, unless the network is down.
  void post(const std::string& name, const std::string& content) const;
  // Waits for a message. Gives nothing if the communicator is aborted first.
  std::optional<std::string> wait_for(const std::string& name) const;
};
