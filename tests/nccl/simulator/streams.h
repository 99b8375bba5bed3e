// A stream is a thread that works through a queue of tasks.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "simulator.h"

using Task = std::function<void()>;

// CUDA's headers declare this type and leave it undefined: a cudaStream_t points to one.
struct CUstream_st {
 public:
  // Queues a task, or adds it to the graph that is being captured.
  void push(Task task);
  // Waits until the tasks queued so far have run, or the GPU has failed.
  void synchronize();
  bool busy() const;

 private:
  void run();
  Task take_next();

  std::mutex mutex_;
  std::condition_variable task_arrived_;
  std::deque<Task> queue_;
  std::atomic<long> pushed_{0};
  std::atomic<long> finished_{0};
  bool thread_started_ = false;
};

using Stream = CUstream_st;

Stream& default_stream();
Stream& stream_of(cudaStream_t handle);

// A graph is the tasks that were pushed during its capture, on whatever stream.
struct CUgraph_st {
  std::vector<Task> tasks;
};

// The graph that is being captured, or null. There is one for the whole process.
extern cudaGraph_t capturing;
