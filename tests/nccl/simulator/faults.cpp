// The faults that a script can inject. rig.py calls these through ctypes.
#include <cstdio>

#include "streams.h"

Faults faults;

static void set_nccl_error_text(const char* text) {
  snprintf(faults.nccl_error_text, sizeof faults.nccl_error_text, "%s", text);
}

EXPORT void rig_kernel(double seconds) {
  default_stream().push([seconds] { usleep(seconds * 1e6); });
}

// Queued, because a real error shows only when the GPU comes to the kernel at fault.
EXPORT void rig_gpu_error(int code) {
  default_stream().push([code] { faults.gpu_error = code; });
}

EXPORT void rig_net_down() { faults.network_down = true; }

// The text is set before the code, since torch's watchdog asks for the text as soon as it sees the code.
EXPORT void rig_nccl_error(int code, const char* text) {
  set_nccl_error_text(text);
  faults.nccl_async_error = code;
}

EXPORT void rig_nccl_init_error(int code, const char* text) {
  set_nccl_error_text(text);
  faults.nccl_init_error = code;
}
