"""What it costs that standard error passes through the stand-in, as a pipe does and a file does not."""

import subprocess
import sys
import tempfile

from benchmarks.harness import compare

MEGABYTES = 200
WRITER = """
import os, sys, time
line, began = b"x" * (int(sys.argv[1]) - 1) + b"\\n", time.perf_counter()
for _ in range(int(sys.argv[2]) * 10**6 // len(line)):
    os.write(2, line)
print(time.perf_counter() - began)
"""
LAUNCHERS = {"torchrun": ["torchrun", "--no-python"], "ptlaunch": ["ptlaunch", "--"]}


def seconds(launcher, line_length, to_a_pipe):
    """As the worker times it, which leaves out the start."""
    argv = [*launcher, sys.executable, "-c", WRITER, str(line_length), str(MEGABYTES)]
    with tempfile.TemporaryFile() as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as reader:
        job = subprocess.run(argv, stdout=subprocess.PIPE, stderr=reader.stdin if to_a_pipe else file, check=True)
    return float(job.stdout)


def cost(repeats):
    for line_length in (100, 10_000):
        for to_a_pipe in (True, False):
            title = f"{MEGABYTES} MB in lines of {line_length:,} bytes to a {'pipe' if to_a_pipe else 'file'}, s"
            compare(title, lambda words, n=line_length, p=to_a_pipe: seconds(words, n, p), LAUNCHERS, repeats)
