"""Each rule of `explain` on a few lines, beside the log that looks alike and must not trip it."""

import pytest

from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.explain import logs
from ptlaunch.model.finding import Finding
from ptlaunch.report.console import render

STEPS = "step 1 loss 2.0\nstep 2 loss 1.9\nstep 3 loss 1.8\n"
FINISHED = STEPS + "training finished\n"
GPU_FULL = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
LOST_PEER = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.1]:7"
NCCL_ERROR = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\n"
)
IB_ERROR = "NET/IB : Got completion from peer 192.0.2.9<4711> with status=12 opcode=0 len=0 vendor err 129 (Recv)"
OOM_KILL = "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.\n"


def raised(text, rank=None, function="<module>", label=""):
    label = label if rank is None else f"[rank{rank}]: "
    lines = f'Traceback (most recent call last):\n  File "/job/a.py", line 9, in {function}\n    f()\n{text}'
    return "".join(f"{label}{line}\n" for line in lines.splitlines())


def caught(text):
    return raised(text, function="attempt")


def failed(status, rank, time="10:00:00", host="oak", with_summary=True):
    pid = 100 + rank
    line = (
        f"E0301 {time}.000000 7 api.py:869] failed (exitcode: {status}) local_rank: {rank % 4} (pid: {pid}) of binary\n"
    )
    return line + entry(status, rank, host) if with_summary else line


def entry(status, rank, host="oak"):
    who = f"  host      : {host}\n  rank      : {rank} (local_rank: {rank % 4})\n"
    return f"{who}  exitcode  : {status} (pid: {100 + rank})\n"


def stopped(time="10:00:00"):
    return f"W0301 {time}.000000 7 api.py:719] Received 15 death signal, shutting down workers\n"


def cancelled(why="", time="10:00:00"):
    return f"slurmstepd: error: *** JOB 7 ON oak CANCELLED AT 2026-03-01T{time} {why}***\n"


def timed_out(rank, number=50, operation="ALLREDUCE", sizes=(8, 8), group=0, in_group=None):
    in_group = rank if in_group is None else in_group
    head = f"[rank{rank}]:[E301 09:59:00.123456789 ProcessGroupNCCL.cpp:616]"
    return (
        f"{head} [Rank {in_group}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number},"
        f" OpType={operation}, NumelIn={sizes[0]}, NumelOut={sizes[1]}, Timeout(ms)=600000)\n"
        f"{head} [PG {group} Rank {in_group}] Exception (either an error or timeout) detected by watchdog at work:"
        f" {number}, last enqueued NCCL work: {number}, last completed NCCL work: {number - 1}.\n"
    )


def all_timed_out(*ranks, **details):
    return "".join(timed_out(rank, **details) for rank in ranks)


def heard(rank, queued):
    return (
        f"[rank{rank}]:[E301 09:59:01.123456789 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
        " Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the debug"
        f" info. Last enqueued NCCL work: {queued}, last completed NCCL work: 49.\n"
    )


def world(size):
    return f"oak:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks {size} cudaDev 0 - Init COMPLETE\n"


def conclude(texts):
    reader = logs.Reader()
    for name, text in zip("abcd", [texts] if isinstance(texts, str) else texts, strict=False):
        reader.read(name, text.splitlines(keepends=True))
    return reader.conclusion()


def check(texts, code, rank, words):
    cause, _ = conclude(texts)
    assert (cause.code, cause.rank) == (code, rank), render(cause)
    assert words in render(cause)
    assert code in PAGES


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


ABORTED = failed(-6, 0)
CLOSED = "W0301 10:00:00.000000 7 api.py:897] Sending process 5 closing signal SIGTERM\n"
GATHER_OF_4 = {"operation": "_ALLGATHER_BASE", "sizes": (8, 32), "group": 1}


@cases(
    {
        "the last rank, by NCCL's size": (world(4) + all_timed_out(0, 1, 2), 3, "never entered all_reduce 50"),
        "the last rank, by torchrun's clean-up": (all_timed_out(0, 1, 2) + CLOSED * 3 + ABORTED, 3, "never"),
        "the last rank, by the gathered size": (all_timed_out(0, 1, 2, **GATHER_OF_4) + ABORTED, 3, "of group 1"),
        "in another file": ([all_timed_out(0, 1) + ABORTED, timed_out(3)], 2, "never"),
        "by its own word": (timed_out(0) + heard(1, 50) + heard(2, 49), 2, "had queued only 49"),
        "alone in a collective": (timed_out(0) + heard(1, 49) + heard(2, 49), 0, "the only one to call it"),
        "out of step": (all_timed_out(0, 1) + timed_out(2, 49, "BROADCAST"), 2, "into broadcast 49"),
        "what follows the abort": (
            all_timed_out(0, 2) + raised("ValueError: loss is nan", rank=0) + CLOSED * 2 + failed(1, 0),
            1,
            "never",
        ),
        "a peer's later network error": (
            [world(3) + all_timed_out(0, 1), raised(NCCL_ERROR + IB_ERROR, rank=2) + failed(1, 2)],
            2,
            "never",
        ),
        "nobody is absent": (world(2) + all_timed_out(0, 1), None, "no rank is absent"),
        "several are silent": (world(8) + all_timed_out(0, 1, 2, 3) + ABORTED, None, "cannot tell"),
        "a log that was cut": (all_timed_out(0, 1, 3), None, "cannot tell"),
        "a node's log is missing": ([world(3) + timed_out(0) + ABORTED, timed_out(1)], None, "cannot tell"),
        "a rank outside the group": (world(3) + all_timed_out(0, 1, group=2) + ABORTED, None, "cannot tell"),
        "ranks within a group": (timed_out(4, in_group=0) + timed_out(6, in_group=2) + ABORTED, None, "ranks 4, 6"),
        "two groups": (all_timed_out(0, 1) + timed_out(2, operation="BROADCAST", group=3), None, "cannot tell"),
        "transfers": (all_timed_out(0, 1, operation="RECV") + timed_out(2, operation="SEND"), None, "cannot tell"),
        "one against one": (timed_out(0) + timed_out(1, operation="BROADCAST"), None, "all_reduce or broadcast"),
        "monitored barrier": (raised("RuntimeError: Rank 2 failed to pass monitoredBarrier in 9 ms", 0), 2, "reach"),
    }
)
def test_whom_a_time_out_blames(case):
    texts, rank, words = case
    check(texts, "collective-stalled", rank, words)


def test_unlike_sizes_matter_only_where_they_must_be_alike():
    check(all_timed_out(0, 1) + timed_out(2, sizes=(4, 4)), "collective-mismatch", 2, "4 elements")
    uneven = all_timed_out(0, 1, operation="ALLTOALL_BASE") + timed_out(2, operation="ALLTOALL_BASE", sizes=(4, 4))
    check(uneven, "collective-stalled", None, "cannot tell")


@cases(
    {
        "preemption": (cancelled("DUE TO PREEMPTION ") + stopped(), "terminated", None, "preempted job 7"),
        "requeue": (cancelled("DUE TO JOB REQUEUE "), "terminated", None, "to requeue it"),
        "scancel": (stopped() + cancelled(), "terminated", None, "scancel"),
        "scancel from 25.05": (cancelled("DUE to SIGNAL Terminated "), "terminated", None, "scancel"),
        "steps in the grace period": (cancelled("DUE TO TIME LIMIT ") + STEPS, "terminated", None, "time limit"),
        "errors in the grace period": (
            cancelled("DUE TO TIME LIMIT ") + raised("OSError: closed", 1) + failed(-9, 0),
            "terminated",
            None,
            "time limit",
        ),
        "errors in another file": (
            [cancelled("DUE TO TIME LIMIT "), raised("OSError: closed", 1) + failed(1, 1, "10:00:02")],
            "terminated",
            None,
            "time limit",
        ),
        "a failed node": (
            all_timed_out(0, 1) + "srun: error: Node failure on elm\n" + cancelled("DUE TO NODE FAILURE, SEE LOG "),
            "node-lost",
            None,
            "job 7 after a node failure on elm",
        ),
        "an error before the limit": (
            raised("KeyError: 'x'", 1) + cancelled("DUE TO TIME LIMIT "),
            "worker-exception",
            1,
            "KeyError",
        ),
        "kill-on-bad-exit": (failed(3, 1) + cancelled(), "worker-exit", 1, "code 3"),
        "memory of a loader": (
            raised("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.", 2) + OOM_KILL,
            "out-of-memory",
            2,
            "a DataLoader worker of rank 2",
        ),
        "memory of a task": ("srun: error: elm: task 3: Out Of Memory\n", "out-of-memory", None, "on elm"),
    }
)
def test_slurms_lines(case):
    check(*case)


WATCHDOG = (
    "[rank1]:[E301 09:59:00.1 ProcessGroupNCCL.cpp:9] [PG 0 Rank 1] Process group watchdog thread terminated with"
)
ASSERTION = "Indexing.cu:1: indexSelectLargeIndex: block: [1,0,0], thread: [3,0,0] Assertion `i < size` failed.\n"
HANDLING = "[rank1]: During handling of the above exception, another exception occurred:\n"
RECORDED = '  traceback : Traceback (most recent call last):\n    File "/job/a.py", line 4, in f\n  KeyError: 3\n'


@cases(
    {
        "NCCL's unknown reason": (raised(NCCL_ERROR + "Cuda failure 1 'invalid argument'", 1), 1, "invalid argument"),
        "an assertion behind cuBLAS": (
            ASSERTION + raised("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", 1) + failed(-6, 1),
            1,
            "Assertion `i < size`",
        ),
        "an assertion behind an abort": (ASSERTION + "Fatal Python error: Aborted\n", None, "Assertion `i < size`"),
        "indented, without a traceback": ("  KeyError: 3\n", None, "KeyError: 3"),
        "only the watchdog speaks": (
            f"{WATCHDOG} exception: CUDA error: an illegal memory access was encountered\n" + failed(-6, 1),
            1,
            "illegal memory access",
        ),
        "before init_process_group": (raised("ImportError: no") + failed(1, 2), 2, "ImportError: no"),
        "caught, logged and left": (caught("KeyError: 3") + failed(1, 2), 2, "KeyError: 3"),
        "quoted by torchrun": (failed(1, 2) + RECORDED, 2, "a.py:4 in f"),
        "behind a logger's margin": (raised("my.Stop: now", label="ERROR 03-01 10:00:00 "), None, "my.Stop: now"),
        "a message on the next line": (raised("ValueError: \nno such split", 1), 1, "ValueError: no such split"),
        "a collective in finally": (raised("KeyError: 3", 1) + HANDLING + raised(LOST_PEER, 1), 1, "KeyError: 3"),
        "the earlier node": (
            [raised("OSError: late", 0) + failed(1, 0, "10:00:09"), raised("OSError: early", 4) + failed(1, 4)],
            4,
            "early",
        ),
        "behind another node's later stop": (stopped("10:00:09") + raised("KeyError: 3", 1) + failed(1, 1), 1, "Key"),
        "before another node's kill": ([caught("KeyError: 3") + failed(1, 2), failed(-9, 4)], 2, "KeyError: 3"),
        "not of the rank that lost it": (raised("KeyError: 3") + raised(LOST_PEER, 0) + failed(1, 0), None, "Key"),
        "a message that ends in a colon": (
            raised("ValueError: missing:") + failed(1, 2, with_summary=False),
            None,
            "local rank 2",
        ),
        "raised under mp.spawn": (
            raised("torch.multiprocessing.spawn.ProcessRaisedException:")
            + "-- Process 1 terminated with the following error:\n"
            + caught("KeyError: 3"),
            None,
            "local rank 1 in a raised KeyError",
        ),
        "on many ranks": (raised("KeyError: 3", 1) + raised("KeyError: 3", 0), 1, "the same on rank 0"),
        "behind a time-out": (raised("KeyError: 3", 1) + timed_out(0) + ABORTED, 1, "KeyError"),
        "behind a network error": ([raised(NCCL_ERROR + IB_ERROR, 0), raised("KeyError: 3", 4)], 4, "KeyError"),
        "a batch script's echo": (raised("KeyError: 3", 1) + failed(1, 1) + "Training completed\n", 1, "KeyError"),
        "a last redraw": (raised("KeyError: 3") + "Epoch 1:  5%|#  | 5/100 [00:01<00:19]\n" * 2, None, "KeyError"),
        "others' buffered steps": (
            raised("KeyError: 3", 1) + failed(1, 1) + STEPS + raised(LOST_PEER, 4) + failed(1, 4, "10:00:05", "elm"),
            1,
            "KeyError",
        ),
    }
)
def test_exceptions(case):
    texts, rank, words = case
    check(texts, "worker-exception", rank, words)


SEMAPHORE = '  File "/usr/lib/python3.10/multiprocessing/synchronize.py", line 57, in __init__\n'
NO_SPACE = "OSError: [Errno 28] No space left on device"


@cases(
    {
        "what()": ("  what():  bad state\n" + failed(-6, 1), "worker-signal", 1, "SIGABRT: bad state"),
        "a kill behind a symptom": (raised(LOST_PEER, 0) + failed(1, 0) + entry(-9, 1), "worker-signal", 1, "SIGKILL"),
        "a kill after a caught error": (caught(GPU_FULL) + failed(-9, 1), "worker-signal", 1, "SIGKILL"),
        "an exit after a survived error": (caught(GPU_FULL) + STEPS + failed(1, 1), "worker-exit", 1, "code 1"),
        "an exit behind a symptom": (raised(LOST_PEER, 0) + failed(1, 1), "worker-exit", 1, "code 1"),
        "argparse": ("a.py: error: unrecognized arguments: -x\n" + failed(2, 0), "worker-exit", 0, "arguments: -x"),
        "DeepSpeed": ("['python', '--local_rank=7'] exits with return code = -9\n", "worker-signal", None, "SIGKILL"),
        "mpirun": (
            "mpirun noticed that process rank 3 with PID 0 on node elm exited on signal 11 (Segmentation fault).\n",
            "worker-signal",
            3,
            "SIGSEGV",
        ),
        "mp.spawn": (
            raised("torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV"),
            "worker-signal",
            None,
            "local rank 1 in a was killed by SIGSEGV",
        ),
        "torchrun's exception alone": (
            raised("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 1"),
            "terminated",
            None,
            "SIGHUP",
        ),
        "Accelerate": (
            raised("subprocess.CalledProcessError: Command '['python', 'a.py']' died with <Signals.SIGKILL: 9>."),
            "worker-signal",
            None,
            "killed by SIGKILL",
        ),
        "a shell": ("run.sh: line 4:  81 Killed       python a.py\n", "worker-signal", None, "SIGKILL"),
        "only a library's line": (
            [ASSERTION + failed(-6, 1), failed(1, 4, "10:00:09")],
            "worker-exception",
            1,
            "device-side assert",
        ),
        "a crash before an exit": ([failed(1, 0), failed(-11, 4)], "worker-signal", 4, "SIGSEGV"),
        "an error while stopping": (stopped() + raised("OSError: closed", 1), "terminated", None, "SIGTERM"),
        "a link before the time-out": (
            raised(NCCL_ERROR + IB_ERROR, 1) + timed_out(0) + ABORTED,
            "fabric-fault",
            1,
            "192.0.2.9",
        ),
        "a full disk": (raised(NO_SPACE, 1), "disk-full", 1, "disk"),
        "a full /dev/shm": (raised(SEMAPHORE + NO_SPACE, 1), "shm-exhausted", 1, "shared memory"),
        "a broken GPU first": (
            raised("RuntimeError: CUDA error: unspecified launch failure", 0)
            + raised("torch.AcceleratorError: CUDA error: uncorrectable NVLink error detected", 1),
            "gpu-fault",
            1,
            "NVLink",
        ),
        "a link, and then a stop": (
            [raised(NCCL_ERROR + IB_ERROR, 0) + failed(1, 0), stopped("10:00:05")],
            "fabric-fault",
            0,
            "192.0.2.9",
        ),
        "a stop, and then a link": (
            [raised(NCCL_ERROR + IB_ERROR, 0) + failed(1, 0), stopped("09:59:00")],
            "terminated",
            None,
            "the launcher in b",
        ),
    }
)
def test_other_deaths(case):
    check(*case)


@cases(
    {
        "a restart": raised(GPU_FULL, 0) + failed(1, 0, with_summary=False) + STEPS + failed(3, 1, "10:00:30"),
        "the same host again": raised(GPU_FULL, 0) + failed(1, 0) + failed(3, 1, "10:00:30"),
        "hours later": raised(GPU_FULL, 0) + failed(1, 0) + failed(3, 1, "15:00:00", "elm"),
        "a requeue": cancelled("DUE TO PREEMPTION ") + "resuming from step 9\n" + failed(3, 1),
        "a requeue without a word": cancelled("DUE TO PREEMPTION ") + failed(3, 1, "10:20:00"),
        "ptlaunch's start": raised(GPU_FULL, 0) + "ptlaunch: local: one node; 2 workers on oak\n" + failed(3, 1),
        "ptlaunch's attempt": raised(GPU_FULL, 0) + "ptlaunch: attempt 2 starts with 1 node\n" + failed(3, 1),
    }
)
def test_the_last_run_counts_without_torchruns_banner(case):
    check(case, "worker-exit", 1, "code 3")


def test_nodes_logs_joined_end_to_end_are_one_run():
    banner = "W0301 09:00:00.000000 7 run.py:793] Setting OMP_NUM_THREADS environment variable\n"
    second = banner + raised(LOST_PEER, 4) + failed(1, 4, host="elm")
    check(banner + raised(GPU_FULL, 0) + failed(1, 0) + second, "out-of-memory", 0, "GPU memory")


@cases(
    {
        "a caught error": caught(GPU_FULL) + "step 1\n",
        "caught in the main module": raised("OSError: slow") + "retrying\n",
        "under --tee with the role rank": raised(GPU_FULL, 0, "attempt") + STEPS,
        "a moving bar": caught(GPU_FULL) + " 5%|#  | 5/100 [00:01]\r 6%|#  | 6/100 [00:01]\r",
        "unknown output": caught(GPU_FULL) + "".join(f"shard {n} read\n" for n in range(80)),
        "a restart that finished": raised(GPU_FULL, 0) + failed(1, 0, with_summary=False) + FINISHED,
        "a time-out and a restart": all_timed_out(0, 1) + ABORTED + FINISHED,
        "a requeue that finished": cancelled("DUE TO PREEMPTION ") + stopped() + FINISHED,
        "noise at shutdown": FINISHED + caught("OSError: handle is closed").replace("/job/", "/lib/site-packages/b/"),
        "an ignored exception": "Exception ignored in: <function f>\n" + raised("OSError: closed"),
        "standard output apart": [FINISHED, caught(GPU_FULL)],
        "a link that recovered": f"oak:1:2 [0] net_ib.cc:9 NCCL WARN {IB_ERROR}\n" + STEPS,
        "a warning of ptlaunch's": f"ptlaunch: warning[out-of-memory]: rank 0 ran out\n  {GPU_FULL}\n  hint: less\n",
    }
)
def test_a_job_that_survived_shows_no_failure(case):
    assert conclude(case) == (None, [])


XID = "oak kernel: NVRM: Xid (PCI:0000:3b:00): {}, pid=7, name=python\n"
LAUNCH_FAILED = "RuntimeError: CUDA error: unspecified launch failure"


def test_an_xid_outranks_the_cuda_error_that_it_caused():
    check(XID.format(79) + raised(LAUNCH_FAILED, 2) + failed(1, 2), "gpu-fault", 2, "Xid")


@cases(
    {
        "the script's own Xid": XID.format(13) + raised(LAUNCH_FAILED, 2) + failed(1, 2),
        "an error that no GPU causes": XID.format(79) + raised("KeyError: 'label'", 2) + failed(1, 2),
    }
)
def test_an_xid_that_is_not_the_cause(case):
    assert conclude(case)[0].code != "gpu-fault"


def test_a_logs_prefix_gives_the_host():
    text = "".join(f"elm-02: {line}" for line in raised("KeyError: 'label'", 9).splitlines(keepends=True))
    cause, _ = conclude(text)
    assert (cause.rank, cause.host) == (9, "elm-02")


def test_a_scripts_own_word_of_an_interrupt_outranks_its_threads_debris():
    debris = caught("ConnectionResetError: [Errno 104] Connection reset by peer")
    check(STEPS + debris + "Keyboard interruption, so training ends early\n", "terminated", None, "SIGINT")


def test_a_helpers_end_hides_no_later_error():
    helper = "run.sh: line 3:  4242 Terminated              nvidia-smi dmon\n"
    check(helper + raised("ValueError: empty shard", 1), "worker-exception", 1, "empty shard")


def test_a_time_out_that_names_its_group_as_torch_2_14_does():
    waits = all_timed_out(0, 1).replace("[Rank ", "[PG GUID 0(default_pg) Rank ")
    check(waits + heard(2, 49) + ABORTED, "collective-stalled", 2, "never entered")


def test_two_ranks_words_in_one_line_are_said_once():
    cause, _ = conclude(raised("SyntaxErrorSyntaxError: : invalid syntaxinvalid syntax"))
    assert cause.message.endswith("raised SyntaxError: invalid syntax")


def test_deepspeeds_launcher_was_signalled():
    said = "[2026-03-01 10:00:00,902] [INFO] [launch.py:328:sigkill_handler] Main process received SIGINT, exiting\n"
    check(STEPS + said, "terminated", None, "SIGINT")


@cases(
    {
        "a helper was terminated": STEPS + "Terminated\n" + STEPS.replace("step ", "step 1"),
        "a helper was terminated at the end": FINISHED + "run.sh: line 9: 12 Terminated  tensorboard\n",
        "a helper hung up": "Hangup\n" + FINISHED,
        "first lines that every rank prints": "reading moth.yaml\n" * 4 + FINISHED,
        "a usage that was asked for": "usage: moth [-h] [--save_to PATH]\n" + FINISHED,
        "an old Xid": XID.format(79) + FINISHED,
        "a thread's error after the end": STEPS + "End training\n" + caught("OSError: handle is closed"),
    }
)
def test_the_healthy_twins_of_stops_and_new_runs(case):
    assert conclude(case)[0] is None


def test_a_symptom_alone_is_no_cause_and_shows_nccls_reason():
    reason = "socketProgress: Connection closed by remote peer elm<4711>"
    symptom = f"a lost its connection to a peer ({reason})"
    assert conclude(raised(NCCL_ERROR + reason, 0) + failed(1, 0) + cancelled()) == (None, [symptom])


@cases(
    {
        "an abort on the way out": raised(LOST_PEER, 0) + "  what():  bad state\n" + ABORTED,
        "an error that it had caught": caught("KeyError: 3") + raised(LOST_PEER, 0) + failed(1, 0),
    }
)
def test_a_rank_that_lost_its_peer_is_not_blamed(case):
    assert conclude(case)[0] is None


def test_a_finding_is_read_back_whole():
    evidence = ("Xid 79", "RuntimeError: CUDA error: unknown error")
    finding = Finding("gpu-fault", "rank 5 (node 1, elm) lost a GPU", "drain it", evidence, "error", 5, 1, "elm")
    assert conclude([raised("KeyError: 3", 0), render(finding, colour=True)])[0] == finding


def test_a_finding_about_another_node_yields_to_that_nodes_log():
    lost = "ptlaunch: error[node-lost]: node 1 (elm) was lost\n  hint: look\n"
    check(lost, "node-lost", None, "elm")
    check([lost, raised(GPU_FULL, 4)], "out-of-memory", 4, "GPU memory")


def test_one_cause_is_found_among_a_thousand_nodes_symptoms():
    def node(rank):
        lines = raised(GPU_FULL if rank == 500 else LOST_PEER, rank) + failed(1, rank, host=f"n{rank}")
        return "".join(f"{rank}: {line}\n" for line in lines.splitlines())

    check("".join(map(node, range(1000))), "out-of-memory", 500, "GPU memory")
    assert conclude("".join(map(node, range(400))))[0] is None


def test_a_summary_alone_names_its_root_cause_which_it_lists_last():
    summary = f"Failures:\n[1]:\n{entry(-7, 1)}Root Cause (first observed failure):\n[0]:\n{entry(-7, 0)}"
    check(summary, "worker-signal", 0, "SIGBUS")


def test_an_exception_that_was_caught_just_before_is_shown_and_an_old_one_is_not():
    earlier, fatal = caught("ImportError: no fused kernel") + "using the plain one\n", raised("KeyError: 'fused'")
    check(earlier + fatal, "worker-exception", None, "with no step since: ImportError: no fused kernel")
    assert "ImportError" not in render(conclude(earlier + STEPS + fatal)[0])


def test_a_ray_workers_death_comes_before_the_drivers_complaint():
    death = caught("ImportError: bad symbol") + "An unexpected internal error occurred while the worker was at work.\n"
    check(death + raised("AssertionError: no actor"), "worker-exception", None, "raised ImportError")


def attempt(number):
    return f"ptlaunch: attempt {number} starts with 2 nodes; this is node 0\n{STEPS}"


def verdict(code):
    return render(Finding(code, "node 1 (elm) has ended", "look")) + "\n"


@pytest.mark.parametrize("code", ["terminated", "gpu-fault"])
@pytest.mark.parametrize(
    ("other_log", "cause"),
    [
        (attempt(0) + attempt(1), None),
        (attempt(0) + attempt(1) + verdict("node-lost"), "node-lost"),
        (attempt(0), "its own"),
    ],
    ids=["the-job-went-on", "and-failed-later", "it-did-not"],
)
def test_a_node_that_left_is_no_cause_once_a_later_attempt_has_started(code, other_log, cause):
    left = attempt(0) + "ptlaunch: SIGTERM: the workers have 30 s to end\n" * (code == "terminated") + verdict(code)
    found, symptoms = conclude([left, other_log])
    assert (found and found.code, symptoms) == (code if cause == "its own" else cause, [])


@pytest.mark.parametrize(("length", "mark"), [(500, ""), (501, "...")])
def test_a_quote_says_when_it_was_cut(length, mark):
    text = "ValueError: ".ljust(length, "x")
    cause, _ = conclude(raised(text, rank=1))
    assert cause.message.endswith(text[:500] + mark)


def test_a_hint_points_to_a_traceback_only_if_the_log_has_one():
    text = "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."
    check(raised(text), "worker-exception", None, "the traceback ends at line 4 ")
    check(f"{text}\n", "worker-exception", None, "its message is at line 1 ")
