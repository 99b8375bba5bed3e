// What every part of the simulator shares. README.md says what the simulator is.
#pragma once

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

// Everything else is compiled hidden, so that a preloaded library replaces only the functions it means to.
#define EXPORT extern "C" __attribute__((visibility("default")))

// The faults that a script has injected. Atomics and arrays have no destructor, so threads may read them during exit.
struct Faults {
  std::atomic<int> gpu_error{0};
  std::atomic<bool> network_down{false};
  std::atomic<int> nccl_async_error{0};
  std::atomic<int> nccl_init_error{0};
  char nccl_error_text[1024] = "";
};

extern Faults faults;

// The result of a call that touches the GPU. An error is sticky: every later call returns it too.
inline cudaError_t gpu_status() { return static_cast<cudaError_t>(faults.gpu_error.load()); }

inline bool gpu_failed() { return gpu_status() != cudaSuccess; }

// The pause between two looks at something that is waited for.
inline void nap() { usleep(5000); }

inline int setting(const char* variable, int fallback) {
  const char* value = getenv(variable);
  return value ? atoi(value) : fallback;
}
