// Streams, and the CUDA runtime's calls on them.
#include "streams.h"

#include <signal.h>

#include <thread>

// A caller that is this far ahead of the GPU blocks, as it does on a full launch queue.
constexpr long LAUNCH_QUEUE_LENGTH = 1024;

// Never freed, like the streams themselves: torch still calls CUDA while static objects are being destroyed.
static std::mutex& all_streams_mutex = *new std::mutex;
static std::vector<Stream*>& all_streams = *new std::vector<Stream*>;

// A GPU takes no signals, so those sent to the process must go to the script's own threads.
static void block_all_signals() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void Stream::push(Task task) {
  if (capturing) {
    capturing->tasks.push_back(std::move(task));
    return;
  }
  while (pushed_ - finished_ >= LAUNCH_QUEUE_LENGTH && !gpu_failed()) nap();

  std::lock_guard lock(mutex_);
  // Started on first use, because torch creates pools of streams and uses few of them.
  if (!thread_started_) {
    thread_started_ = true;
    std::thread(&Stream::run, this).detach();
  }
  queue_.push_back(std::move(task));
  pushed_++;
  task_arrived_.notify_one();
}

void Stream::synchronize() {
  long target = pushed_;
  while (finished_ < target && !gpu_failed()) nap();
}

bool Stream::busy() const { return finished_ < pushed_; }

void Stream::run() {
  block_all_signals();
  while (true) {
    Task task = take_next();
    while (gpu_failed()) nap();  // a GPU that has failed runs nothing more
    task();
    finished_++;
  }
}

Task Stream::take_next() {
  std::unique_lock lock(mutex_);
  while (queue_.empty()) task_arrived_.wait(lock);
  Task task = std::move(queue_.front());
  queue_.pop_front();
  return task;
}

static Stream* create_stream() {
  auto stream = new Stream;
  std::lock_guard lock(all_streams_mutex);
  all_streams.push_back(stream);
  return stream;
}

// A copy, so that nobody holds the lock while waiting for a stream that hangs.
static std::vector<Stream*> existing_streams() {
  std::lock_guard lock(all_streams_mutex);
  return all_streams;
}

Stream& default_stream() {
  static Stream* stream = create_stream();
  return *stream;
}

Stream& stream_of(cudaStream_t handle) {
  bool is_default = handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? default_stream() : *handle;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = create_stream();
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = create_stream();
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (gpu_failed()) return gpu_status();
  return stream_of(stream).busy() ? cudaErrorNotReady : cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  stream_of(stream).synchronize();
  return gpu_status();
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  for (Stream* stream : existing_streams()) stream->synchronize();
  return gpu_status();
}
