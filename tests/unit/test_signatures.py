"""The messages that the live verdict and `explain` both know."""

import pytest

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.catalogue import PAGES


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("cudaErrorECCUncorrectable: uncorrectable ECC error encountered", "gpu-fault"),
        ("Cuda failure 214 'uncorrectable ECC error encountered'", "gpu-fault"),
        ("Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error", "gpu-fault"),
        ("Triton Error [CUDA]: an illegal memory access was encountered", "worker-exception"),
        ("Loss.cu:250: kernel: block: [0,0,0], thread: [9,0,0] Assertion `t >= 0` failed.", "worker-exception"),
        ("Call to ibv_reg_dmabuf_mr failed with error Cannot allocate memory", "fabric-fault"),
        ("Call to ibv_modify_qp failed with error Invalid argument", "fabric-fault"),
        ("NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129", "fabric-fault"),
        ("Failed to CUDA calloc 10485760 bytes", "out-of-memory"),
        ("HIP error: out of memory", "out-of-memory"),
        ("HIP error: invalid device function", "cuda-mismatch"),
        ("HIP error: an illegal memory access was encountered", "worker-exception"),
        ("HIP error: uncorrectable ECC error encountered", "gpu-fault"),
        ("No HIP GPUs are available", "too-few-gpus"),
        ("XPU out of memory. Tried to allocate 2 GiB", "out-of-memory"),
        ("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "out-of-memory"),
        ("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)", "worker-exception"),
        ("Aborting process on rank 0 due to timeout - timeout watchdog detected operation timeout", None),
        ("std::bad_alloc", "out-of-memory"),
        ("Error: failed to extend /dev/shm/nccl-AbCdEf to 9637892 bytes", "shm-exhausted"),
        ('IoError(Os { code: 28, kind: StorageFull, message: "No space left on device" })', "disk-full"),
        ("socketStartConnect: Connect to 192.0.2.7<4711> failed : Software caused connection abort", None),
        ("socketProgress: Connection closed by remote peer elm<4711>", None),
    ],
)
def test_a_known_message(text, code):
    assert signatures.recognise(text).code == code


@pytest.mark.parametrize(
    "text",
    [
        "uncorrectable ECC errors: 0",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory",
        "NCCL INFO Failed to open libibverbs.so[.1]",
        "Failed to connect to example.org port 443",
    ],
)
def test_words_that_only_look_alike(text):
    assert signatures.recognise(text) is None


@pytest.mark.parametrize(("other", "code"), [("ALLREDUCE", "collective-mismatch"), ("REDUCE", "collective-stalled")])
def test_the_debug_wrapper_tells_unlike_sizes_from_unlike_calls(other, code):
    runs = "Rank {} is running collective: CollectiveFingerPrint(SequenceNumber=7, OpType={}, TensorShape=[{}])"
    text = f"Detected mismatch between collectives on ranks. {runs.format(0, 'ALLREDUCE', 4)}, but "
    assert signatures.recognise(text + runs.format(1, other, 8)).code == code


def test_only_torch_raises_symptoms():
    assert signatures.of_exception("RuntimeError: Socket Timeout").code is None
    assert signatures.of_exception("botocore.ClientError: Socket Timeout") is None


def test_every_cause_has_a_page():
    assert {signature.code for signature in signatures.SIGNATURES} - {None} <= set(PAGES)
