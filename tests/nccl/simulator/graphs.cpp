// CUDA graphs. What is launched during a capture is kept in a list, and replayed in order on one stream.
#include "streams.h"

cudaGraph_t capturing = nullptr;

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  capturing = new CUgraph_st;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = capturing;
  capturing = nullptr;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// CUDA 12's header renames this to cudaStreamGetCaptureInfo_v2, which has one parameter fewer.
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph,
                                            const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                            const cudaGraphEdgeData** /*edges*/,
#endif
                                            size_t* /*dependency_count*/) {
  if (id) *id = reinterpret_cast<size_t>(capturing);
  if (graph) *graph = capturing;
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = graph->tasks.size();
  return cudaSuccess;
}

// The executable graph is the graph itself, which is why destroying either must free nothing.
EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                                 unsigned long long /*flags*/) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// ProcessGroupNCCL2 ties its work to the graph with a user object. No graph is ever freed here, so neither is that.
EXPORT cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t, unsigned, unsigned) {
  *object = static_cast<cudaUserObject_t>(pointer);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }

EXPORT cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  auto graph = reinterpret_cast<cudaGraph_t>(executable);
  for (const Task& task : graph->tasks) stream_of(stream).push(task);
  return gpu_status();
}
