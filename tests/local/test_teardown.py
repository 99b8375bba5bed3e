"""A rank that has raised ends as it would under plain Python: with its threads, exit handlers and teardown."""

import bz2
import gzip
import pickle
import shutil
import sqlite3
import subprocess
import zipfile

import pytest

from tests.conftest import unavailable
from tests.lab import scripts
from tests.lab.processes import PYTHONS

MARKS_TEARDOWN = """
class Last:
    def __del__(self, mkdir=os.mkdir): mkdir("torn-down")
last = Last()
"""


@pytest.fixture(params=PYTHONS)
def run(start, script, request):
    return lambda body: start(
        "ptlaunch", "--per-node", "--", request.param, script(body, scripts.PLAIN + MARKS_TEARDOWN)
    )


@pytest.mark.parametrize("mode", ["--per-worker", "--warm"])
def test_exit_handlers_run_and_files_are_flushed(start, script, tmp_path, mode):
    body = """
        import atexit, ctypes
        gc.unfreeze()  # Python never finalizes what the prelude has frozen
        log = open("log", "w"); log.write("step 1\\n")
        atexit.register(log.write, "at exit\\n")
        sys.stdout = open(1, "w"); print("from Python", end=" "); ctypes.CDLL(None).printf(b"from C")
        try: raise ValueError("bad batch")
        finally: log.write("finally\\n")
    """
    job = start("ptlaunch", mode, script(body, scripts.GROUP + MARKS_TEARDOWN))
    job.fails(1, "worker-exception", "bad batch")
    assert (tmp_path / "log").read_text() == "step 1\nfinally\nat exit\n"
    assert "from Python" in job.out and "from C" in job.out and (tmp_path / "torn-down").exists()


@pytest.mark.quick
def test_finalizers_generators_and_exit_handlers_in_c_run(run, tmp_path):
    if not shutil.which("cc"):
        unavailable("this needs a C compiler")
    source = (
        b'#include <stdlib.h>\n#include <sys/stat.h>\nvoid w(void) { mkdir("of-c", 0700); } void go() { atexit(w); }'
    )
    subprocess.run(["cc", "-xc", "-shared", "-fPIC", "-", "-o", tmp_path / "libp.so"], input=source, check=True)
    body = """
        import ctypes; ctypes.CDLL("./libp.so").go()
        def rows(mkdir=os.mkdir):
            try: yield
            finally: mkdir("of-a-generator")
        data = rows(); next(data)
        raise ValueError
    """
    run(body).fails(1, "worker-exception")
    assert all((tmp_path / name).exists() for name in ("torn-down", "of-c", "of-a-generator"))


@pytest.mark.parametrize(
    ("writes", "reads"),
    [
        ("import bz2; f = bz2.open('kept', 'wb'); f.write(b'x')", lambda path: bz2.decompress(path.read_bytes())),
        (
            "import zipfile; f = zipfile.ZipFile('kept', 'w'); f.writestr('a', 'x')",
            lambda path: zipfile.ZipFile(path).read("a"),
        ),
        (
            "import sqlite3; f = sqlite3.connect('kept'); f.execute(\"create table t as select x'78'\")",
            lambda path: sqlite3.connect(path).execute("select * from t").fetchone()[0],
        ),
        (
            "import dbm.dumb, shelve; f = shelve.Shelf(dbm.dumb.open('kept'), writeback=True)\n"
            "f['a'] = []; f['a'].append(b'x')",
            lambda path: pickle.loads(path.with_suffix(".dat").read_bytes())[0],
        ),
    ],
    ids=["a-file-of-another-kind", "a-plain-file-that-a-finalizer-finishes", "a-native-librarys-file", "a-shelf"],
)
def test_a_file_that_needs_more_than_a_flush_is_finished(run, tmp_path, writes, reads):
    run(f"{writes}\nraise ValueError").fails(1, "worker-exception")
    assert (tmp_path / "torn-down").exists() and reads(tmp_path / "kept") == b"x"


@pytest.mark.parametrize("scope", ["if True:", "@lambda main: main()\ndef main():"], ids=["global", "local"])
def test_a_warm_rank_finishes_its_archives(start, script, tmp_path, scope):
    body = f"""import gzip, zipfile\n{scope}
    log = gzip.open("log.gz", "wt"); log.write("x")
    archive = zipfile.ZipFile("kept.zip", "w"); archive.writestr("a", "x")
    raise ValueError("bad batch")"""
    start("ptlaunch", "--warm", script(body, prelude="")).fails(1, "worker-exception", "bad batch")
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"x"
    assert zipfile.ZipFile(tmp_path / "kept.zip").read("a") == b"x"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("try: 1 / 0\nexcept Exception as e: sys.last_value, sys.last_traceback = e, e.__traceback__", 0),
        ("raise KeyboardInterrupt", 130),
        ("pass", 0),
    ],
)
def test_any_other_end_keeps_its_teardown_and_its_code(run, tmp_path, body, code):
    assert run(body).wait() == code and (tmp_path / "torn-down").exists()


@pytest.mark.parametrize("code", [0, 7])
def test_a_hook_chooses_the_code(run, code):
    assert run(f"sys.excepthook = lambda *_: sys.exit({code})\nraise ValueError").wait() == code
