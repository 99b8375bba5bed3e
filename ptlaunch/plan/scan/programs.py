"""What well-known programs do, as far as that bears on how a command is run."""

import os
import re
from collections.abc import Sequence

from ptlaunch.plan.command import is_python
from ptlaunch.probe import launchers

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
BUILT_INS = frozenset(
    {
        *(":", "[", "test", "true", "false", "echo", "printf", "set", "unset", "shift", "trap", "wait", "read"),
        *("exit", "return"),
        *("ulimit", "umask", "shopt", "type", "hash", "break", "continue", "getopts", "pwd", "popd"),
    }
)
_TOOLS = frozenset(
    {
        *("sleep", "tail", "cat", "watch", "top", "htop", "tmux", "screen", "sshd", "dropbear", "service"),
        *("supervisord", "code-server", "notebook", "marimo", "tensorboard", "start-notebook.sh", "start-notebook.py"),
        *("start-singleuser.sh", "start-singleuser.py", "http.server", "nvidia-smi", "nvtop", "dcgmi", "rocm-smi"),
        *("nvcc", "ibstat", "ibv_devinfo", "pip", "pip3", "apt", "apt-get", "ssh-keygen", "ls", "env", "printenv"),
        *("id", "whoami", "hostname", "uname", "date", "df", "du", "free", "ps", "which", "grep", "head", "tee"),
        *("mkdir", "touch", "chmod", "chown", "cp", "mv", "ln", "rm", "tar", "rsync", "curl", "wget", "git"),
        *("seq", "sed", "awk", "sort", "uniq", "wc", "cut", "tr", "diff", "expr", "jq", "nproc", "stat", "dirname"),
        *("basename", "realpath", "readlink", "mktemp", "rmdir", "sync", "md5sum", "sha256sum", "gzip", "gunzip"),
        *("zip", "unzip", "xz", "zstd", "find", "aws", "gsutil", "s5cmd", "rclone", "azcopy", "lscpu", "getent"),
        *("ffmpeg", "ffprobe", "sox", "convert", "magick", "openssl", "split", "shuf", "paste", "dd", "base64"),
        *("7z", "pigz", "bzip2", "lz4", "zcat", "git-lfs", "sha1sum", "scp", "aria2c", "pdftotext", "sqlite3"),
    }
)
_RUN_THEIR_ARGUMENTS = ("watch", "tmux", "screen", "supervisord", "jupyter", "find", "awk")
_NAMES_CODE = re.compile(r"python|\.(?:py|sh|ipynb|conf)\b|\./|\?|torchrun|launch|deepspeed")
_CALL_TORCHRUN = {
    "llamafactory-cli": (),
    "lmf": (),
    "llamafactory.cli": (),
    "swift": ("sft", "pt", "rlhf", "infer", "export", "eval", "deploy", "rollout", "sample"),
    "megatron": ("sft", "pt", "rlhf", "export"),
    "axolotl": (),
    "xtuner": ("train",),
    "trl": ("sft", "dpo", "grpo", "kto", "rloo", "reward"),
}
"""Each with the verbs that make it so, if its name is not enough."""
_PREFIXES = frozenset(
    {
        *("env", "exec", "time", "nohup", "nice", "ionice", "setsid", "stdbuf", "timeout", "taskset", "numactl"),
        *("tini", "dumb-init", "sudo", "gosu", "prlimit", "nvidia_entrypoint.sh", "command", "srun", "xargs"),
    }
)
_PREFIXES_WITH_A_VERB = frozenset(
    {f"{tool} run" for tool in ("uv", "poetry", "pdm", "pipenv", "hatch", "pixi", "conda", "mamba", "micromamba")}
    | {"nsys profile"}
)
_NAME_A_PACKAGE = ("--with", "--extra", "--group", "--package", "--python", "--name", "-n", "--environment")
_ARGUMENT_OF_A_PREFIX = re.compile(r"-.*|\w+=.*|[\d.,-]+[smhd]?|0x\w+", re.DOTALL)


def launcher(argv: Sequence[str]) -> str | None:
    """The name of a program, or a Python module, that starts ranks when it is given these arguments."""
    name = os.path.basename(argv[0])
    verbs = _CALL_TORCHRUN.get(name)
    if verbs is not None and argv[1:] and not argv[1].startswith("-") and (not verbs or argv[1] in verbs):
        return name
    return launchers.name_of(name, argv[1:])


def is_a_tool(argv: Sequence[str]) -> bool:
    """True for a program, or a Python module, that is sure not to train."""
    name = os.path.basename(argv[0]) if os.path.isabs(argv[0]) else argv[0]  # `./top` is the user's own
    if name in _RUN_THEIR_ARGUMENTS and "".join(argv[1:2]) not in ("lab", "notebook"):
        return not any(map(_NAMES_CODE.search, argv[1:]))
    return name in _TOOLS or name in BUILT_INS or name.startswith(("jupyter", "tensorboard."))


def may_drop_the_probe(prefix: Sequence[str]) -> bool:
    """True if these words, in front of a command, may take away the PYTHONPATH through which the probe is loaded."""
    name = os.path.basename(prefix[0]) if prefix else ""
    clears = name == "env" and not {"-", "-i", "--ignore-environment"}.isdisjoint(prefix)
    return clears or name in ("sudo", "srun") or any("PYTHONPATH" in word for word in prefix)


def without_prefix(argv: Sequence[str]) -> Sequence[str] | None:
    """The command that one like `env A=1` or `uv run` starts; None if it is no such command."""
    name = os.path.basename(argv[0])
    if name in _PREFIXES:
        rest = argv[2:] if name == "gosu" else argv[1:]
    elif " ".join((name, *argv[1:2])) in _PREFIXES_WITH_A_VERB:
        rest = argv[2:]
    else:
        return None
    for at, word in enumerate(rest):
        if name == "uv" and word in ("-m", "--module"):
            return ["python", "-m", *rest[at + 1 :]]
        if not (_ARGUMENT_OF_A_PREFIX.fullmatch(word) or _is_a_value(rest, at)):
            return rest[at:]
    return None


def _is_a_value(words: Sequence[str], at: int) -> bool:
    """Of the option before it. Where that may be a switch, a word that looks like a program is taken for one."""
    before = words[at - 1] if at else ""
    if before in _NAME_A_PACKAGE:
        return True
    follows_an_option = before.startswith("-") and before != "--" and "=" not in before
    return follows_an_option and at + 1 < len(words) and not is_known(words[at:])


def is_known(words: Sequence[str]) -> bool:
    """True if they begin with an interpreter, a script or a launcher."""
    name = os.path.basename(words[0])
    is_interpreted = is_python(name) or name in SHELLS or name.endswith((".py", ".sh"))
    return is_interpreted or launcher(words) is not None


def text_or_script(args: Sequence[str]) -> tuple[bool, Sequence[str]]:
    """From a shell's arguments: whether it was given -c, and what follows its options."""
    has_text, at = False, 0
    while at < len(args) and args[at].startswith(("-", "+")):
        is_short = not args[at].startswith("--")
        has_text |= is_short and "c" in args[at]
        at += 2 if is_short and args[at].endswith(("o", "O")) else 1
    return has_text, args[at:]
