"""What one look into a worker says about it."""

from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.model.frames import LOADER_WORKER, Frame, Thread, users_frame
from ptlaunch.model.ranks import Doing, Phase, Sample, Task
from ptlaunch.model.readings import Look

C10D = "torch/distributed/distributed_c10d.py"
_LOADER = "torch/utils/data/"
_BLOCKING = ("all_", "barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter", "send", "recv", "new_")
DDP_SET_UP = "DDP's constructor"
_OF_DDPS_SET_UP = ("_verify_param_shape_across_processes", "_sync_module_states")
"""These make their collectives from C++."""
GPU_WAITS = frozenset(
    {"item", "cpu", "to", "cuda", "tolist", "float", "int", "bool", "synchronize", "_cuda_synchronize", "replay"}
)
"""Calls in which a thread can stand for long only if its GPU has work queued."""
_HOST_WAITS = frozenset({"acquire", "select", "poll", "recv", "recv_into", "read", "waitpid", "exists", "stat"})
_PROMPTS = (
    ("/bdb.py", "dispatch_"),  # pdb, ipdb, pudb and torch.distributed.breakpoint
    ("/pdb.py", "interaction"),  # the same, after an exception
    ("/IPython/terminal/", "interact"),
    ("/pydevd.py", "do_wait_suspend"),  # VS Code and PyCharm
    ("/code.py", "interact"),
)
_TASKS: tuple[tuple[str, str, Task], ...] = (
    ("torch/_dynamo/convert_frame.py", "", "compiling"),
    ("torch/_dynamo/symbolic_convert.py", "", "compiling"),  # of a deep stack, only the ends are known
    ("torch/_functorch/_aot_autograd/graph_", "aot_", "compiling"),
    ("torch/_inductor/compile_fx.py", "", "compiling"),
    ("torch/_inductor/codecache.py", "", "compiling"),
    ("torch/_inductor/cpp_builder.py", "", "compiling"),
    ("torch/_inductor/async_compile.py", "", "compiling"),
    ("/triton/compiler/", "", "compiling"),
    ("torch/utils/cpp_extension.py", "", "building an extension"),
    ("torch/serialization.py", "save", "saving"),
    ("torch/distributed/checkpoint/state_dict_saver.py", "", "saving"),
    ("/safetensors/", "save", "saving"),
    ("/transformers/", "save_", "saving"),
    ("/multiprocessing/util.py", "_exit_function", "awaiting a child"),
    ("/getpass.py", "", "at a prompt"),
)


def sample(look: Look, initialised: bool, main_sleeps: bool) -> Sample:
    """`initialised` is whether the rank has ever had a process group."""
    call = distributed_call(look.stack)
    unfinished = look.unfinished or ()
    # An asynchronous operation of gloo's holds up only a rank that sleeps on it.
    awaited = [operation for operation in unfinished if operation.nccl or main_sleeps or call]
    phase: Phase = "running" if initialised else "starting"
    if call == "init_process_group":
        phase = "init_process_group"
    elif call or awaited or (look.gloo_is_busy and main_sleeps):
        phase = "collective"
    in_loader = is_loading(look.stack)
    return Sample(
        phase=phase,
        operation=call or (awaited[0].name if awaited else None),
        where=users_frame(look.stack),
        in_loader=in_loader,
        inits=(look.init,) if look.init else (),
        groups=look.groups,
        handling=look.handling,
        unfinished=unfinished,
        doing=_doing(look, main_sleeps),
        peer=look.peer,
        busy_with=_task(look),
        trains=initialised or look.has_begun or in_loader,
        replays_graphs=look.captured_a_graph,
    )


def with_new_stack(last: Sample, stack: Sequence[Frame]) -> Sample:
    """For a rank of which nothing else can be read any more."""
    in_loader = is_loading(stack)
    where, trains = users_frame(tuple(stack)), last.trains or in_loader
    return replace(last, where=where, in_loader=in_loader, trains=trains, busy_with=task_in(stack))


def is_loading(stack: Sequence[Frame]) -> bool:
    """Importing torch passes through the same files."""
    return _is_inside(stack, _LOADER) and not _is_inside(stack, "/torch/__init__.py", "<module>")


def distributed_call(stack: Sequence[Frame]) -> str | None:
    """The outermost call into torch.distributed that can wait for other ranks."""
    for frame in reversed(stack):
        if frame.file.endswith("torch/distributed/utils.py") and frame.function in _OF_DDPS_SET_UP:
            return DDP_SET_UP
        makes_collectives = frame.file.endswith((C10D, "torch/distributed/_functional_collectives.py"))
        if makes_collectives and frame.function.startswith(("init_process_group", *_BLOCKING)):
            return frame.function
    return None


def _is_inside(stack: Sequence[Frame], path: str, function: str = "") -> bool:
    return any(path in frame.file and frame.function.startswith(function) for frame in stack)


def at_a_prompt(stacks: Sequence[Sequence[Frame]]) -> bool:
    return any(_is_inside(stack, path, function) for stack in stacks for path, function in _PROMPTS)


def asks_the_user(look: Look) -> bool:
    """Only where that is certain. Another read of standard input may wait for a program that has hung."""
    return look.callee == "input" or _is_inside(look.stack, "/getpass.py")


def _task(look: Look) -> Task | None:
    if look.may_read_a_prompt:
        return "at a prompt"
    return task_in(look.stack)


def task_in(stack: Sequence[Frame]) -> Task | None:
    """Importing those files is no such task."""
    calls = [frame for frame in stack if frame.function != "<module>"]
    return next((task for path, function, task in _TASKS if _is_inside(calls, path, function)), None)


def checkpoint_thread(threads: Sequence[Thread]) -> str | None:
    """The name of a thread, other than the main one, that is in a collective of torch.distributed.checkpoint."""
    saving = (thread for thread in threads[1:] if _is_inside(thread.frames, "torch/distributed/checkpoint/"))
    return next((thread.name for thread in saving if distributed_call(thread.frames)), None)


def _doing(look: Look, main_sleeps: bool) -> Doing:
    if at_a_prompt([look.stack, *(thread.frames for thread in look.threads)]):
        return "debugger"
    if _is_inside(look.stack, C10D, "destroy_process_group"):
        return "destroy"
    if _is_inside(look.stack, "/threading.py", "_shutdown") or _task(look) == "awaiting a child":  # or for its threads
        return "exit"
    if distributed_call(look.stack):
        return "call"
    if look.callee in GPU_WAITS:
        return "gpu-wait"
    if _is_inside(look.stack, "torch/autograd/__init__.py", "backward"):
        return "backward"
    if look.callee == "sleep":
        return "sleep"
    return "other" if main_sleeps or look.callee is None or look.callee in _HOST_WAITS else "busy-in-c"


def thread_in_the_way(threads: Sequence[Thread]) -> Thread | None:
    """The thread that the main one, which comes first, may be waiting for: to end, or through a queue or a future."""
    if not threads or not _is_inside(threads[0].frames[:1], "/threading.py"):
        return None
    if _is_inside(threads[0].frames, "/threading.py", "_shutdown"):
        return _first_in_users_code([thread for thread in threads[1:] if not thread.daemon])
    return _first_in_users_code([t for t in threads[1:] if any(frame.is_users for frame in t.frames)])


def loader_worker(stack: Sequence[Frame]) -> Thread | None:
    """A child's stack if it is a DataLoader's worker, without the frames that a fork inherits from its parent."""
    for depth, frame in enumerate(stack):
        if frame.function == "_worker_loop":
            return Thread(LOADER_WORKER, tuple(stack[: depth + 1]))
    return None


def busy_loader_worker(workers: Sequence[Thread]) -> Thread | None:
    """One that is not just waiting for its next batch to be ordered."""
    return _first_in_users_code([w for w in workers if not _is_inside(w.frames[-2:], "/multiprocessing/", "get")])


def _first_in_users_code(threads: Sequence[Thread]) -> Thread | None:
    """Else the first of all. Only its innermost such frame is kept."""
    in_users_code = [thread for thread in threads if any(frame.is_users for frame in thread.frames)]
    for thread in in_users_code or threads:
        if frame := users_frame(thread.frames):
            return Thread(thread.name, (frame,))
    return None
