"""Messages of torch, gloo, NCCL and NVML, and whether each tells a cause or only that a peer went missing."""

import re
from dataclasses import dataclass

SHM_HINT = (
    "mount a larger /dev/shm (an emptyDir with `medium: Memory`, or docker --shm-size), or use fewer loader workers"
)
CUDA_MEMORY_HINT = "shrink the batch or the model, and check with nvidia-smi that no other process holds the GPU"
HOST_MEMORY_HINT = "raise the memory limit, or use fewer workers or loader workers; this is host memory, not the GPU's"
PEER_HINT = "the cause is on another rank or in the network: look at the nodes that logged nothing of the kind"


@dataclass(frozen=True)
class Signature:
    pattern: str
    code: str | None
    """None for a symptom."""
    meaning: str
    hint: str = PEER_HINT


SIGNATURES = (
    Signature(
        r"CUDA out of memory|CUDA error: out of memory|HIP out of memory|torch\.(cuda\.)?OutOfMemoryError",
        "out-of-memory",
        "ran out of GPU memory",
        CUDA_MEMORY_HINT,
    ),
    Signature(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^MemoryError",
        "out-of-memory",
        "could not allocate host memory",
        HOST_MEMORY_HINT,
    ),
    Signature(
        r"insufficient shared memory \(shm\)|unable to allocate shared memory\(shm\)|out of shared memory|shared memory"
        r" segment (/dev/shm/)?nccl-|unable to write to file </torch_",
        "shm-exhausted",
        "ran out of shared memory",
        SHM_HINT,
    ),
    Signature(
        r"The server socket has failed to listen on any local network address",
        "port-in-use",
        "could not open the store's port",
        "end the process that holds the port, or choose another",
    ),
    Signature(
        r"Ping failed, invalid value returned from server",
        None,
        "found no store at the master's port",
        "look for a proxy, another service on that port, or unlike torch versions",
    ),
    Signature(
        r"Unable to find address for|no socket interface found",
        "bad-interface",
        "found no usable network interface",
        "correct or unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME",
    ),
    Signature(
        r"ss1\.ss_family == ss2\.ss_family",
        "bad-interface",
        "mixed IPv4 and IPv6",
        "set GLOO_SOCKET_IFNAME to interfaces of one IP family",
    ),
    Signature(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "too-few-gpus",
        "shares a GPU with another rank",
        "lower --nproc-per-node, and choose the device by LOCAL_RANK",
    ),
    Signature(
        r"invalid device ordinal",
        "too-few-gpus",
        "asked for a GPU that it cannot see",
        "match --nproc-per-node to the visible GPUs, and choose the device by LOCAL_RANK",
    ),
    Signature(
        r"Driver/library version mismatch|Failed to initialize NVML|system not yet initialized",
        "gpu-driver",
        "met a broken GPU driver",
        "run nvidia-smi on that node; check the fabric manager; repair or avoid the node",
    ),
    Signature(
        r"Detected mismatch between collectives on ranks",
        "collective-stalled",
        "called another collective than its peers",
        "every rank must make the same collective calls in the same order",
    ),
    Signature(
        r"environment variable \w+ expected, but not set",
        "bad-setting",
        "lacks a variable for env://",
        "start the script through a launcher",
    ),
    Signature(
        r"unrecognized arguments: --local[-_]rank",
        "bad-setting",
        "does not know the --local-rank argument",
        "read LOCAL_RANK, or give ptlaunch --local-rank-arg=local_rank",
    ),
    Signature(
        r"ms for (recv|send) operation to complete|Watchdog caught collective operation timeout|failed to pass"
        r" monitoredBarrier",
        None,
        "timed out in a collective",
        "a peer was stuck, slow or in another collective; `ptlaunch stacks` shows which, while it happens",
    ),
    Signature(
        r"wait timeout after|clients joined|RendezvousTimeoutError|retrieving ncclUniqueId from|Socket Timeout",
        None,
        "timed out waiting for its peers",
        "find the node or rank that never arrived; compare --nnodes and the ranks",
    ),
    Signature(
        r"The client socket has (timed out|failed to connect)|The connection to the C10d store has failed",
        None,
        "could not reach the store",
        "read node 0's log, and check the master's address and port",
    ),
    Signature(r"Gloo connectFullMesh failed|exceeded error retry count", None, "could not connect to a peer"),
    Signature(
        r"Connection closed by peer|/gloo/transport/|remote process exited or there was a network"
        r" error|ncclRemoteError|NCCL communicator was aborted",
        None,
        "lost its connection to a peer",
    ),
    Signature(
        r"to recv, got 0 bytes|DistNetworkError|DistStoreError|RendezvousClosedError|Error waiting on exit barrier",
        None,
        "lost the store",
    ),
)
_COMPILED = [(re.compile(signature.pattern), signature) for signature in SIGNATURES]


def recognise(text: str) -> Signature | None:
    return next((signature for pattern, signature in _COMPILED if pattern.search(text)), None)


def of_exception(text: str) -> Signature | None:
    """For `Type: message`. An HTTP or storage client's words can be the same as those of a symptom."""
    signature = recognise(text)
    from_torch = re.match(r"RuntimeError|torch\.|Dist\w+Error|Rendezvous", text)
    return signature if signature and (signature.code or from_torch) else None
