"""`--preload`: what is imported in the template, and what is watched for."""

import json
import random
import subprocess

import pytest

SEES = 'say(json.dumps([attempt, sorted(m for m in sys.modules if m.startswith("lib_"))]))\n'
DRIVER = """
static int is_initialised;
int cuInit(unsigned flags) { is_initialised = 1; return 0; }
int cuDeviceGetCount(int *count) { return is_initialised ? 0 : 3; }
"""
LAZY = """
import importlib
def __getattr__(name):
    if name != "Trainer": raise AttributeError(name)
    return importlib.import_module("lib_lazy.trainer")
"""
HARMFUL = {
    "lib_rank": ("import os; RANK = os.getenv('RANK')", "RANK"),
    "lib_thread": (
        "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "starts a thread",
    ),
    "lib_native_thread": (
        "import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_long()), None, c.pause, None)",
        "starts a thread",
    ),
    "lib_cuda": ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "initialises CUDA"),
    "lib_copy": ("import os; ALL = os.environ.copy()", "reads the whole environment"),
    "lib_scan": ("import os; OWN = [n for n in os.environ if n.startswith('LIB_')]", "reads the whole environment"),
    "lib_seed": ("import torch; torch.manual_seed(0)", "random numbers"),
}


@pytest.fixture
def run(start, script, tmp_path):
    libraries = {name: text for name, (text, _) in HARMFUL.items()} | {
        "lib_plain": "import os; HOME = os.getenv('LIB_HOME'); os.environ.setdefault('SET_BY_LIB', '1')",
        "lib_loads_cuda": "import ctypes; ctypes.CDLL('libcuda.so.1')",
        "lib_lazy/__init__": LAZY,
        "lib_lazy/trainer": "",
        "lib_lazy/unused": "",
        "lib_needs_rank": "import lib_rank",
        "lib_plugin": "import lib_own_elsewhere",
        "lib_setting": "import os; CACHE = os.getenv('LIB_CACHE')",
        "lib_overwrites": "import os; os.environ['LIB_MODE'] = 'library'",
        "lib_dice": "import random; OWN, SEEDED = random.Random(), random.Random(1)",
        "lib_shadowed": "WHOSE = 'installed'",
        "lib_crash": "import os, sys\nif 'job' not in sys.argv[0]: os.abort()",
    }
    for name, text in libraries.items():
        script(text, "", f"site-packages/{name}.py")
    script("", "", "editable/lib_own_elsewhere.py")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER.encode(), check=True
    )
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{tmp_path}/editable", "LD_LIBRARY_PATH": tmp_path}
    return lambda body, *options, **more: start("ptlaunch", "--warm", *options, script(body), **env | more)


def seen(job):
    return dict(json.loads(line) for line in job.out.splitlines() if line.startswith("["))


@pytest.mark.quick
def test_named_modules_are_there_with_what_the_script_takes_from_them(run):
    body = f"""
{SEES}
from lib_lazy import Trainer
try: from lib_lazy import Gone
except ImportError: say(os.environ["SET_BY_LIB"])
"""
    job = run(body, "--preload", "lib_plain, lib_lazy,lib_loads_cuda").succeeds()
    assert seen(job) == {0: ["lib_lazy", "lib_lazy.trainer", "lib_loads_cuda", "lib_plain"]}
    assert job.out.endswith("\n1\n")


@pytest.mark.parametrize("name", HARMFUL)
def test_a_named_module_that_is_harmful_means_a_cold_start_and_a_line(run, name):
    job = run(SEES, f"--preload={name}").succeeds(quietly=False)
    assert seen(job) == {0: []}
    assert [name in line for line in job.err.splitlines() if HARMFUL[name][1] in line] == [True]


@pytest.mark.parametrize(
    ("first", "env"), [("os.environ['LIB_MODE'] = 'script'", {}), ("", {"LIB_MODE": "job"})], ids=["script", "job"]
)
def test_a_library_that_overwrites_a_variable_still_has_the_last_word(run, first, env):
    job = run(f"{first}\nimport lib_overwrites; say(os.environ['LIB_MODE'])", "--preload=lib_overwrites", **env)
    assert job.succeeds(quietly=False).out == "library\n" and "LIB_MODE" in job.err


def test_the_scans_of_libraries_whose_prefix_is_known_cost_no_warm_start(run, script):
    script("import os; SETTINGS = dict(os.environ)", "", "site-packages/fsspec.py")
    body = "say('fsspec' in sys.modules); os.environ['LIB_HOME'] = 'mine'"
    assert run(body, "--preload=fsspec", LIB_HOME="outer").succeeds().out == "True\n"


def test_a_librarys_own_generator_is_seeded_afresh_unless_it_chose_the_seed(run):
    body = "dice = sys.modules['lib_dice']; say(dice.OWN.random(), dice.SEEDED.random())"
    job = run(body, "--preload=lib_dice", "--nproc-per-node=2").succeeds()
    own, seeded = zip(*(map(float, line.split()) for line in job.out.splitlines()), strict=True)
    assert own[0] != own[1] and seeded == (random.Random(1).random(),) * 2


def test_a_misspelt_module_is_a_warning(run):
    job = run(SEES, "--preload=lib_plian,lib_plain,json.laod").succeeds(quietly=False)
    assert seen(job) == {0: ["lib_plain"]} and job.warnings == ["bad-setting"] * 2
    assert "--preload names lib_plian, which cannot be imported" in job.err


@pytest.mark.quick
def test_auto_learns_the_harmless_libraries_and_no_others(run, script):
    script("", "", "lib_own.py")
    script("WHOSE = 'vendored'", "", "vendor/lib_shadowed.py")
    body = f"""
{SEES}
os.environ["_".join(["LIB", "CACHE"])] = "mine"; sys.path.insert(0, "vendor")
import importlib.util; importlib.util.find_spec("lib_loads_cuda")
import lib_needs_rank, lib_plain, lib_own, lib_plugin, lib_setting, lib_shadowed, lib_crash, {", ".join(HARMFUL)}
from lib_lazy import Trainer
assert (lib_rank.RANK, lib_setting.CACHE, lib_shadowed.WHOSE) == ("0", "mine", "vendored")
if attempt == 0: os.kill(os.getpid(), 9)
"""
    job = run(body, "--preload=auto", "--max-restarts=1").succeeds(quietly=False)
    assert seen(job) == {0: [], 1: ["lib_lazy", "lib_lazy.trainer", "lib_plain"]}
    assert job.warnings == ["worker-signal"] and "despite --warm" not in job.err
    assert "--preload auto has added lib_lazy, lib_plain" in job.err and "lib_needs_rank reads RANK" in job.err


REMOVES_UNSEEN = """
for name in ("LIB_CACHE", "LIB_HOME"): os.environ.pop(name, None)
import lib_setting, lib_plain
"""


def test_a_variable_that_is_removed_unseen_gets_a_warning(run):
    job = run(REMOVES_UNSEEN, "--preload=lib_setting,lib_plain", LIB_CACHE="outer").succeeds(quietly=False)
    assert job.warnings == ["bad-setting"] and "removes LIB_CACHE, which lib_setting has already read" in job.err


def test_auto_leaves_out_a_library_whose_variable_is_removed_and_not_for_a_restored_one(run):
    restores = "saved = os.environ.copy(); os.environ.clear(); os.environ.update(saved)"
    body = f"""
{SEES}
os.environ.pop("LIB_" + "CACHE".upper()); {restores}
import lib_setting, lib_plain
assert lib_setting.CACHE is None
if attempt == 0: os.kill(os.getpid(), 9)
"""
    job = run(body, "--preload=auto", "--max-restarts=1", LIB_CACHE="outer", LIB_HOME="home").succeeds(quietly=False)
    assert seen(job) == {0: [], 1: ["lib_plain"]}


def test_auto_learns_while_the_job_trains(run, tmp_path, touch):
    (tmp_path / "site-packages/lib_talks.py").write_text("import os, sys; print('imported by', sys.argv[0])")
    body = "import lib_talks, torch; torch.distributed.init_process_group('gloo'); wait_for('finish')"
    job = run(body + "; torch.distributed.destroy_process_group()", "--preload=auto")
    job.says("^imported by .*template_main")
    touch("finish")
    assert job.succeeds().out.count("imported by") == 2


@pytest.mark.parametrize(
    ("options", "env", "said"),
    [
        (["--preload=auto"], {}, "--preload needs --warm"),
        (["--warm"], {"PTLAUNCH_PRELOAD": "scikit-learn"}, "PTLAUNCH_PRELOAD"),
        (["--warm"], {"PTLAUNCH_PRELOAD": ",".join(f"m{n}" for n in range(201))}, "up to 200"),
    ],
)
def test_bad_settings(start, script, options, env, said):
    start("ptlaunch", *options, script(""), **env).fails(78, "bad-setting", said)
