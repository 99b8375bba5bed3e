// NCCL's communicators: their messages, and how they are made, asked for errors and ended.
#include "communicators.h"

#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

static std::string path_of(const std::string& name) { return std::string(getenv("RIG_DIR")) + "/" + name; }

std::string ncclComm::message_name(const std::string& topic, long number, int sender) const {
  return id + "." + topic + std::to_string(number) + "." + std::to_string(sender);
}

void ncclComm::post(const std::string& name, const std::string& content) const {
  if (faults.network_down) return;
  // Renamed into place, so that no rank reads half a message.
  std::string path = path_of(name);
  std::string draft = path + "~";
  std::ofstream(draft) << content;
  rename(draft.c_str(), path.c_str());
}

std::optional<std::string> ncclComm::wait_for(const std::string& name) const {
  while (!aborted) {
    std::ifstream file(path_of(name));
    if (file && !faults.network_down) {
      std::stringstream content;
      content << file.rdbuf();
      return content.str();
    }
    nap();
  }
  return std::nullopt;
}

// Makes a communicator, and blocks until all its ranks have done so.
static ncclResult_t join(ncclComm_t* result, const std::string& id, int size, int rank) {
  if (faults.nccl_init_error) return static_cast<ncclResult_t>(faults.nccl_init_error.load());
  auto comm = new ncclComm{id, rank, size};
  *result = comm;
  comm->post(comm->message_name("init", 0, rank), "1");
  for (int peer = 0; peer < size; peer++) comm->wait_for(comm->message_name("init", 0, peer));
  return ncclSuccess;
}

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int ids_made;
  memset(id, 0, sizeof *id);
  snprintf(id->internal, sizeof id->internal, "%d-%d", getpid(), ids_made);
  ids_made++;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, size, rank);
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return join(comm, id.internal, size, rank);
}

// Ranks that give the same color form a new communicator, in the order that they have in the parent.
EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int /*key*/, ncclComm_t* child, ncclConfig_t*) {
  long number = parent->splits++;
  parent->post(parent->message_name("split", number, parent->rank), std::to_string(color));

  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    auto peer_color = parent->wait_for(parent->message_name("split", number, peer));
    if (!peer_color) break;
    if (std::stoi(*peer_color) != color) continue;
    size++;
    if (peer < parent->rank) rank++;
  }

  *child = nullptr;
  if (color < 0) return ncclSuccess;  // NCCL_SPLIT_NOCOLOR: this rank joins none
  std::string child_id = parent->message_name("child", number, color);
  return join(child, child_id, size, rank);
}

EXPORT ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = static_cast<ncclResult_t>(faults.nccl_async_error.load());
  return ncclSuccess;
}

EXPORT const char* ncclGetLastError(ncclComm_t) { return faults.nccl_error_text; }

EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->aborted = true;
  usleep(1000 * setting("RIG_ABORT_MS", 0));
  return ncclSuccess;
}

// Waits for the operations that have begun, so a collective that hangs also hangs destroy_process_group.
EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  while (comm->operations_running > 0 && !comm->aborted) nap();
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }
