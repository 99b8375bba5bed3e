"""Messages of torch, gloo, NCCL, CUDA and NVML, and whether each tells a cause or only that a peer went missing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

SHM_HINT = (
    "mount a larger /dev/shm (an emptyDir with `medium: Memory`, or docker --shm-size), or use fewer loader workers"
)
CUDA_MEMORY_HINT = "shrink the batch or the model, and check with nvidia-smi that no other process holds the GPU"
HOST_MEMORY_HINT = "raise the memory limit, or use fewer workers or loader workers; this is host memory, not the GPU's"
PEER_HINT = "the cause is on another rank or in the network: look at the nodes that logged nothing of the kind"
NCCL_SET_UP_HINT = (
    "from torch 2.15 the error leaves out NCCL's reason; run with NCCL_DEBUG=WARN, and `ptlaunch explain` the log"
)
GPU_HINT = "take that node out of service, and read `nvidia-smi -q` and dmesg there; the GPU needs a reset or repair"
MEMLOCK_HINT = "lift the limit on locked memory: `ulimit -l unlimited`, docker --ulimit memlock=-1, or IPC_LOCK"
_LINK_HINT = "if that peer's ranks were alive, check both adapters with ibstat, and the cables and switches between"
SIZE_HINT = "every rank must give the same shape and type; look for a short last batch, or a branch on the rank"
_KERNEL_HINT = "a kernel's error shows later than it happens; run with CUDA_LAUNCH_BLOCKING=1 to get the true line"
_CUDA_SAYS = r"(?i:CUDA ?(?:\w{1,20} )?(?:error|failure)|Error \[CUDA\])[^\n\\]{0,40}?"
"""torch, NCCL and Triton each put their own words in front of CUDA's."""


@dataclass(frozen=True)
class Signature:
    pattern: str
    code: str | None
    """None for a symptom."""
    meaning: str
    """What a rank did. It may name the pattern's groups, in braces."""
    hint: str = PEER_HINT
    may_be_a_symptom: bool = False
    """A peer's death can cause it too, so any other cause wins."""
    is_of_the_job: bool = False
    """The rank that reports it need not be the one at fault."""


_OF_THE_HARDWARE = (
    Signature(_CUDA_SAYS + "uncorrectable ECC error", "gpu-fault", "met an uncorrectable ECC error", GPU_HINT),
    Signature(_CUDA_SAYS + "uncorrectable NVLink error", "gpu-fault", "met an uncorrectable NVLink error", GPU_HINT),
    Signature(
        r"nvmlDeviceGetHandleBy\w{1,20}\(.{0,40}\) failed: (Unknown Error|GPU is lost)|GPU has fallen off the bus"
        r"|Unable to determine the device handle for GPU|NVMLError_GpuIsLost",
        "gpu-fault",
        "found that the driver has lost a GPU",
        GPU_HINT,
    ),
    Signature(
        r"Driver/library version mismatch|Failed to initialize NVML|system not yet initialized"
        r"|unsupported display driver / cuda driver combination",
        "gpu-driver",
        "met a broken GPU driver",
        "run nvidia-smi on that node; check the fabric manager; repair or avoid the node",
    ),
    Signature(
        r"driver version is insufficient for CUDA runtime|NVIDIA driver on your system is too old"
        r"|forward compatibility was attempted on non supported HW",
        "cuda-mismatch",
        "has a GPU driver that is too old for torch's CUDA",
        "use a torch that is built for an older CUDA, or update the driver",
    ),
    Signature(
        r"no kernel image is available for execution",
        "cuda-mismatch",
        "has a GPU for which torch, or an extension, was not built",
        "use a build for this GPU's architecture; TORCH_CUDA_ARCH_LIST chooses that for an extension",
    ),
    Signature(
        r"ibv_(reg_\w{1,20}|create_cq|create_qp) failed with error Cannot allocate memory",
        "fabric-fault",
        "could not lock memory for InfiniBand, which is usually the memlock limit",
        MEMLOCK_HINT,
    ),
    Signature(
        r"Call to (?P<call>ibv_\w{1,30}) failed",
        "fabric-fault",
        "could not set up InfiniBand: {call} failed",
        "check the adapters with ibstat, the memlock limit, NCCL_IB_HCA and NCCL_IB_GID_INDEX",
        may_be_a_symptom=True,
    ),
    *(
        Signature(
            r"Got (?:completion|CQE with error) from peer (?!with )(?P<peer>[^\s<]{1,100})" + adapter,
            "fabric-fault",
            "got an InfiniBand error from peer {peer}" + named,
            _LINK_HINT,
            may_be_a_symptom=True,
        )
        for adapter, named in ((r".{0,400}?\bhca (?P<adapter>[\w.-]+)", " on adapter {adapter}"), ("", ""))
    ),
    Signature(
        r"NET/IB ?: .{0,60}?Got (completion (from peer )?|CQE )with (error|status)",
        "fabric-fault",
        "got an InfiniBand error from a peer",
        _LINK_HINT,
        may_be_a_symptom=True,
    ),
)
_OF_A_KERNEL = (
    Signature(
        _CUDA_SAYS + r"device-side assert triggered|thread: \[[\d,]{5,20}\],? Assertion ",
        "worker-exception",
        "failed a device-side assert",
        f"look for a label or an index that is out of range; {_KERNEL_HINT}",
    ),
    Signature(
        _CUDA_SAYS + r"(?P<what>an illegal memory access|an illegal instruction|misaligned address)",
        "worker-exception",
        "ran a kernel that failed: {what}",
        _KERNEL_HINT,
    ),
    Signature(
        _CUDA_SAYS + "Invalid access of peer GPU",
        "worker-exception",
        "met a CUDA error: Invalid access of peer GPU memory",
        "the script, NVLink or a peer's death can cause this; look for an Xid in that node's dmesg",
        may_be_a_symptom=True,
    ),
    Signature(
        _CUDA_SAYS + r"(?P<what>unspecified launch failure|unknown error|busy or unavailable)",
        "worker-exception",
        "met a CUDA error: {what}",
        "the script or the GPU can cause this; if it keeps to one GPU, look for an Xid in that node's dmesg",
    ),
)
_OF_AMD_AND_INTEL = (
    Signature(
        r"HIP (error: )?out of memory|XPU out of memory|hipErrorOutOfMemory|_ERROR_OUT_OF_DEVICE_MEMORY",
        "out-of-memory",
        "ran out of GPU memory",
        "shrink the batch or the model, and check that no other process holds the GPU",
    ),
    Signature(
        r"HIP error: uncorrectable ECC error",
        "gpu-fault",
        "met an uncorrectable ECC error",
        "take that node out of service, and read `amd-smi metric` and dmesg there",
    ),
    Signature(
        r"HIP error: (invalid device function|no kernel image)|hipErrorNoBinaryForGpu",
        "cuda-mismatch",
        "has a GPU for which torch, or an extension, was not built",
        "use a build for this GPU's architecture; PYTORCH_ROCM_ARCH chooses that for an extension",
    ),
    Signature(
        r"HIP error: (an illegal memory access|device-side assert)|Memory access fault by GPU node"
        r"|HSA_STATUS_ERROR_(EXCEPTION|MEMORY_APERTURE_VIOLATION)",
        "worker-exception",
        "ran a kernel that failed",
        "look for an index that is out of range; run with AMD_SERIALIZE_KERNEL=3 to get the true line",
    ),
    Signature(
        r"HW Exception by GPU node|HIP error: unspecified launch failure|_ERROR_DEVICE_LOST",
        "worker-exception",
        "lost its GPU, which hung or was reset",
        "the script or the GPU can cause this; if it keeps to one GPU, read that node's dmesg",
    ),
    Signature(
        r"(UR_RESULT|PI)_ERROR_OUT_OF_RESOURCES",
        "worker-exception",
        "ran out of its GPU's resources",
        "that is most often memory: shrink the batch or the model",
    ),
    Signature(
        r"No (HIP GPUs|XPU devices) are available|The device index is out of range",
        "too-few-gpus",
        "asked for a GPU that it cannot see",
        "give the container the GPUs, match --nproc-per-node to them, and choose the device by LOCAL_RANK",
    ),
)
STORE_UNREACHED = Signature(
    r"The client socket has (timed out|failed to connect)|The connection to the C10d store has failed",
    None,
    "could not reach the store",
    "read node 0's log, and check the master's address and port",
)
SIGNATURES = (
    *_OF_AMD_AND_INTEL,
    *_OF_THE_HARDWARE,
    *_OF_A_KERNEL,
    Signature(
        _CUDA_SAYS + r"out of memory|CUDA out of memory|torch\.(cuda\.)?OutOfMemoryError"
        r"|Failed to CUDA calloc",
        "out-of-memory",
        "ran out of GPU memory",
        CUDA_MEMORY_HINT,
    ),
    Signature(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^MemoryError|std::bad_alloc"
        r"|^OSError: \[Errno 12\] Cannot allocate memory|_ArrayMemoryError",
        "out-of-memory",
        "could not allocate host memory",
        HOST_MEMORY_HINT,
    ),
    Signature(
        r"insufficient shared memory \(shm\)|unable to allocate shared memory\(shm\)|out of shared memory"
        r"|creating shared memory segment (/dev/shm/)?nccl-|unable to write to file </torch_"
        r"|failed to extend /dev/shm/nccl-|DataLoader worker \(pid \d+\) is killed by signal: Bus error",
        "shm-exhausted",
        "ran out of shared memory",
        SHM_HINT,
    ),
    Signature(
        r"unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing file",
        "disk-full",
        "could not finish a file in torch.save, most likely because the disk is full",
        "check the free space and the quota where the checkpoint goes, and delete the broken file",
    ),
    Signature(
        r"\[Errno (28|122)\] (No space left on device|Disk quota exceeded)"
        r"|(No space left on device|Disk quota exceeded) \(os error (28|122)\)|Os \{ code: (28|122), ",
        "disk-full",
        "could not write, because the disk is full or over its quota",
        "free some space there, or write elsewhere",
    ),
    Signature(
        r"op\.preamble\.length <= op\.nbytes\. (?P<got>\d+) vs (?P<expected>\d+)",
        "collective-mismatch",
        "and a peer gave a collective tensors of unlike sizes: it was sent {got} bytes, and expected {expected}",
        SIZE_HINT,
        is_of_the_job=True,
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
        r"Expected tensor on cuda:\d+ but found tensor on cuda:|ProcessGroupNCCL is bound to device",
        "worker-exception",
        "gave a collective a tensor on another GPU than its process group's",
        "from torch 2.15 a group is bound to the GPU of LOCAL_RANK; to use another, give init_process_group device_id",
    ),
    Signature(
        r"^(bdb\.)?BdbQuit",
        "worker-exception",
        "came to a breakpoint, and its debugger quit, as it does at once without a terminal",
        "remove the breakpoint() or set_trace(), set PYTHONBREAKPOINT=0, or run one worker in a terminal",
    ),
    Signature(
        r"invalid device ordinal",
        "too-few-gpus",
        "asked for a GPU that it cannot see",
        "match --nproc-per-node to the visible GPUs, and choose the device by LOCAL_RANK",
    ),
    Signature(
        r"Detected mismatch between collectives on ranks\. Rank \d+ is running collective: CollectiveFingerPrint"
        r"\((?P<call>SequenceNumber=\d+, OpType=\w{1,40}, ).{0,600}?CollectiveFingerPrint\((?P=call)",
        "collective-mismatch",
        "and a peer gave a collective tensors of unlike sizes or types",
        SIZE_HINT,
        is_of_the_job=True,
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
        r" monitoredBarrier|timeout watchdog detected operation timeout|(collective|NCCL) operation timed out",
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
    STORE_UNREACHED,
    Signature(
        r"[Cc]onnect to (?P<peer>\S{1,60})<\d+> failed ?: (No route to host|Network is unreachable)",
        "peer-unreachable",
        "has no route to {peer}, a peer's address for NCCL",
        "if that node was up, set NCCL_SOCKET_IFNAME to an interface on which the nodes reach each other",
        may_be_a_symptom=True,
    ),
    Signature(
        r"Gloo connectFullMesh failed|exceeded error retry count|[Cc]onnect to \S{1,60}<\d+> failed",
        None,
        "could not connect to a peer",
    ),
    Signature(
        r"Connection closed by peer|/gloo/transport/|remote process exited or there was a network"
        r" error|ncclRemoteError|NCCL communicator was aborted|Connection closed by remote peer"
        r"|timeout watchdog detected operation error",
        None,
        "lost its connection to a peer",
    ),
    Signature(
        r"Failed to initialize NCCL communicator",
        "worker-exception",
        "could not set up NCCL",
        NCCL_SET_UP_HINT,
        may_be_a_symptom=True,
    ),
    Signature(
        r"to recv, got 0 bytes|DistNetworkError|DistStoreError|RendezvousClosedError|Error waiting on exit barrier",
        None,
        "lost the store",
    ),
)
_COMPILED = [(re.compile(signature.pattern), signature) for signature in SIGNATURES]


def recognise(text: str) -> Signature | None:
    return first_match(_COMPILED, text)


def first_match(compiled: Iterable[tuple[re.Pattern[str], Signature]], text: str) -> Signature | None:
    for pattern, signature in compiled:
        if match := pattern.search(text):
            return replace(signature, meaning=signature.meaning.format_map(match.groupdict()))
    return None


def of_exception(text: str) -> Signature | None:
    """For `Type: message`. An HTTP or storage client's words can be the same as those of a symptom."""
    signature = recognise(text)
    from_torch = re.match(r"RuntimeError|torch\.|Dist\w+Error|Rendezvous", text)
    return signature if signature and (signature.code or from_torch) else None
