// NCCL's collectives, sends and receives. Each is a task on a stream, so the call that queues it returns at once.
#include <algorithm>
#include <cstring>
#include <memory>

#include "communicators.h"
#include "streams.h"

// An operation has two halves, which both run on the stream's thread.
struct Operation {
  ncclComm_t comm;
  cudaStream_t stream;
  Task post;  // tells the peers, and never blocks
  Task wait;  // blocks until the peers have posted too
};

static thread_local int group_depth;
static thread_local std::vector<Operation> grouped;

// All post before any waits. Otherwise a ring of ranks that each send and then receive would deadlock.
static void run_together(const std::vector<Operation>& operations) {
  for (const Operation& operation : operations) {
    operation.comm->operations_running++;
    operation.post();
  }
  for (const Operation& operation : operations) {
    operation.wait();
    operation.comm->operations_running--;
  }
}

static ncclResult_t launch_unless_in_group() {
  if (group_depth != 0 || grouped.empty()) return ncclSuccess;
  std::vector<Operation> operations;
  operations.swap(grouped);
  stream_of(operations.front().stream).push([operations] { run_together(operations); });
  return ncclSuccess;
}

static ncclResult_t submit(const Operation& operation) {
  grouped.push_back(operation);
  return launch_unless_in_group();
}

EXPORT ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupEnd() {
  group_depth--;
  return launch_unless_in_group();
}

static size_t bytes_in(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return count * 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return count * 4;
    case ncclFloat16:
    case ncclBfloat16:
      return count * 2;
    default:  // integers and floats of 8 bits
      return count;
  }
}

static std::string read_buffer(const void* buffer, size_t bytes) {
  return std::string(static_cast<const char*>(buffer), bytes);
}

// Collectives

// What a collective does with the input of one rank.
using UseInput = std::function<void(int sender, const char* data)>;

// Queues a collective. It ends when every rank has posted one of the same kind and size, and otherwise hangs.
static ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, const std::string& kind, const void* input,
                               size_t bytes, UseInput use_input) {
  std::string header = kind + std::to_string(bytes) + ":";
  // Numbered when it runs and not when it is queued, because a graph runs the same task many times.
  auto number = std::make_shared<long>();

  Task post = [=] {
    *number = comm->collectives++;
    comm->post(comm->message_name("collective", *number, comm->rank), header + read_buffer(input, bytes));
  };
  Task wait = [=] {
    for (int sender = 0; sender < comm->size; sender++) {
      auto message = comm->wait_for(comm->message_name("collective", *number, sender));
      if (!message) return;
      bool matches = message->compare(0, header.size(), header) == 0;
      if (!matches) {
        while (!comm->aborted) nap();
        return;
      }
      use_input(sender, message->data() + header.size());
    }
  };
  return submit({comm, stream, post, wait});
}

// Nothing is summed: every rank gets rank 0's input, so that at least they agree.
EXPORT ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t,
                                  ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_in(count, type);
  return collective(comm, stream, "reduce", input, bytes, [=](int sender, const char* data) {
    if (sender == 0) memcpy(output, data, bytes);
  });
}

EXPORT ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                                  ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_in(count, type);
  return collective(comm, stream, "broadcast", input, bytes, [=](int sender, const char* data) {
    if (sender == root) memcpy(output, data, bytes);
  });
}

EXPORT ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                              cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

EXPORT ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                  cudaStream_t stream) {
  size_t bytes = bytes_in(count, type);
  return collective(comm, stream, "gather", input, bytes, [=](int sender, const char* data) {
    char* slot = static_cast<char*>(output) + sender * bytes;
    memcpy(slot, data, bytes);
  });
}

// The ranks meet, and the output is left as it is.
EXPORT ncclResult_t ncclReduceScatter(const void* input, void* /*output*/, size_t count, ncclDataType_t type,
                                      ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, "scatter", input, bytes_in(count, type), [](int, const char*) {});
}

// Sends and receives. The receiver posts that it is ready, so that a send to an absent rank hangs too.

static std::string transfer_name(ncclComm_t comm, int sender, int receiver, long number) {
  std::string topic = "to" + std::to_string(receiver) + "-";
  return comm->message_name(topic, number, sender);
}

static std::string ready_name(const std::string& transfer) { return transfer + ".ready"; }

EXPORT ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int receiver, ncclComm_t comm,
                             cudaStream_t stream) {
  size_t bytes = bytes_in(count, type);
  auto transfer = std::make_shared<std::string>();

  Task post = [=] {
    long number = comm->sends_to[receiver]++;
    *transfer = transfer_name(comm, comm->rank, receiver, number);
    comm->post(*transfer, read_buffer(input, bytes));
  };
  Task wait = [=] { comm->wait_for(ready_name(*transfer)); };
  return submit({comm, stream, post, wait});
}

EXPORT ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int sender, ncclComm_t comm,
                             cudaStream_t stream) {
  size_t bytes = bytes_in(count, type);
  auto transfer = std::make_shared<std::string>();

  Task post = [=] {
    long number = comm->receives_from[sender]++;
    *transfer = transfer_name(comm, sender, comm->rank, number);
    comm->post(ready_name(*transfer), "1");
  };
  Task wait = [=] {
    auto message = comm->wait_for(*transfer);
    if (message) memcpy(output, message->data(), std::min(message->size(), bytes));
  };
  return submit({comm, stream, post, wait});
}
