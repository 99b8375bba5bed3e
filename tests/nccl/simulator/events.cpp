// Events, by which torch learns that a collective has ended, and makes one stream wait for another.
#include <pthread.h>

#include <cstdio>
#include <memory>

#include "streams.h"

using Flag = std::shared_ptr<std::atomic<bool>>;

// Each recording has a flag of its own, so that recording again does not affect a stream that already waits.
struct CUevent_st {
 public:
  // The flag of the latest recording, which is set when its stream comes to it.
  Flag reached() const { return std::atomic_load(&reached_); }

  Flag start_recording() {
    Flag flag = std::make_shared<std::atomic<bool>>(false);
    std::atomic_store(&reached_, flag);
    return flag;
  }

 private:
  Flag reached_ = std::make_shared<std::atomic<bool>>(true);  // an event that was never recorded counts as reached
};

static void log_query() {
  char thread_name[16];
  pthread_getname_np(pthread_self(), thread_name, sizeof thread_name);
  fprintf(stderr, "query from %s\n", thread_name);
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (capturing) return cudaSuccess;  // a graph replays on one stream, so it needs no events to keep its order
  Flag reached = event->start_recording();
  stream_of(stream).push([reached] { *reached = true; });
  return gpu_status();
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (getenv("RIG_LOG_QUERIES")) log_query();
  if (gpu_failed()) return gpu_status();
  return *event->reached() ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  while (!*event->reached() && !gpu_failed()) nap();
  return gpu_status();
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  *milliseconds = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (capturing) return gpu_status();
  Flag reached = event->reached();
  stream_of(stream).push([reached] {
    while (!*reached) nap();
  });
  return gpu_status();
}
