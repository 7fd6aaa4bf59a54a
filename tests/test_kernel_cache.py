"""The kernel cache on disk, and what importing hodsl leaves out."""

import ctypes
import errno
import inspect
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest

from hodsl.backends.numba import store

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it uses file modes and signals")

ROOT = Path(__file__).parent.parent
ANSWER = 0x1234_5678_9ABC
KERNEL = f"""from hodsl.backends.numba.lanes import kernel


@kernel
def answer(job):
    job[0] = {ANSWER}
"""

# A process that compiles KERNEL. It skips hodsl's __init__, and so the seconds that torch takes to import.
WRITER = f"""
import ctypes, os, pathlib, signal, sys, types
sys.modules["hodsl"] = types.ModuleType("hodsl")
sys.modules["hodsl"].__path__ = [{str(ROOT / "hodsl")!r}]
from hodsl.backends.numba import lanes, store

def interrupted(rename):
    def wrapper(*names):
        if sys.argv[1] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        print("ready", flush=True)
        input()
        return rename(*names)
    return wrapper

if sys.argv[1] != "run":
    pathlib.Path.rename = interrupted(pathlib.Path.rename)
kernel, job = store.compile_kernel({KERNEL!r}, "answer"), ctypes.c_int64()
kernel.ctypes(ctypes.pointer(job))
print(job.value, kernel.cache_hits)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HODSL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load():
    """Compiles the kernel as a new process would, checks its answer, and says where it came from."""
    kernel, job = store.compile_kernel.__wrapped__(KERNEL, "answer"), ctypes.c_int64()
    kernel.ctypes(ctypes.pointer(job))
    assert job.value == ANSWER
    return "disk" if kernel.cache_hits else "compiler"


def start(mode):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", WRITER, mode], text=True, **pipes)


def names(folder):
    return sorted(path.name.partition("_")[0] for path in folder.iterdir())


def test_another_process_finds_the_kernel(cache):
    assert load() == "compiler"
    assert start("run").communicate()[0].split() == [str(ANSWER), "1"]
    assert names(cache) == ["kernel"]


def test_the_folders_are_closed_to_others_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.delenv("HODSL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new" / "home"))
    umask = os.umask(0)
    try:
        assert [load(), load()] == ["compiler", "disk"]
    finally:
        os.umask(umask)
    (entry,) = (tmp_path / "new" / "home" / "hodsl").iterdir()
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in (entry, *entry.parents[:3])] == [0o700] * 4


@pytest.mark.parametrize(("which", "mode"), [(".", 0o777), (".", 0o1777), (".", 0o770), ("..", 0o777)])
def test_nothing_is_loaded_from_a_folder_that_others_can_write(cache, which, mode, monkeypatch):
    load()
    monkeypatch.setattr(store, "_is_own_group", lambda _: False)
    (cache / which).chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        assert load() == "compiler"


def test_a_sticky_parent_is_no_danger(cache):
    cache.parent.chmod(0o1777)
    assert [load(), load()] == ["compiler", "disk"]


def test_a_folder_of_another_user_is_not_used(cache, monkeypatch):
    load()
    if os.geteuid() == 0:
        os.chown(cache, 54321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.warns(UserWarning, match="other users can write"):
        assert load() == "compiler"


def test_an_entry_that_others_can_write_is_replaced(cache):
    load()
    (entry,) = cache.iterdir()
    entry.chmod(0o777)
    assert [load(), load()] == ["compiler", "disk"]


def test_numbas_own_cache_folder_is_left_alone(tmp_path, monkeypatch):
    shared = str(tmp_path / "shared")
    monkeypatch.setattr(numba.config, "CACHE_DIR", shared)
    assert [load(), load()] == ["compiler", "disk"]
    assert (os.path.exists(shared), numba.config.CACHE_DIR) == (False, shared)


def other_answer(data):
    right, wrong = (number.to_bytes(8, sys.byteorder) for number in (ANSWER, ANSWER + 1))
    return data.replace(right, wrong) if right in data else data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("file", ["*.py", "*.nbi", "*.nbc", "checksum"])
@pytest.mark.parametrize(
    "damage", [None, lambda data: data[: len(data) // 2], other_answer], ids=["gone", "cut", "bit"]
)
def test_a_damaged_entry_is_rebuilt(cache, file, damage):
    load()
    (path,) = cache.rglob(file)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert [load(), load()] == ["compiler", "disk"]


def test_a_killed_writer_leaves_no_entry_and_its_draft_is_swept_later(cache):
    writer = start("die")
    writer.communicate()
    assert (writer.returncode, names(cache)) == (-signal.SIGKILL, ["draft"])
    assert [load(), load()] == ["compiler", "disk"]
    assert names(cache) == ["draft", "kernel"]  # for all that anyone knows, it is still being written
    os.utime(next(cache.glob("draft_*")), (0, 0))
    store._sweep.cache_clear()
    store.import_source("another = 1")
    assert names(cache) == ["kernel", "kernel"]


def test_writers_that_finish_together_leave_one_good_entry(cache):
    writers = [start("wait") for _ in range(2)]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 2
    with ThreadPoolExecutor() as pool:
        printed = list(pool.map(lambda writer: writer.communicate("\n")[0].split(), writers))
    assert printed == [[str(ANSWER), "0"]] * 2
    assert (names(cache), load()) == (["kernel"], "disk")


def test_threads_compile_a_kernel_once():
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: load(), range(4))) == ["compiler", "disk", "disk", "disk"]


@pytest.mark.parametrize("upgraded", ["numba", "python", "hodsl"])
def test_an_upgrade_gets_entries_of_its_own(cache, upgraded, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_toolchain", store._toolchain.__wrapped__)
    load()
    with monkeypatch.context() as patch:
        if upgraded == "hodsl":
            for helper in Path(store.__file__).parent.glob("*.py"):
                (tmp_path / helper.name).write_bytes(helper.read_bytes() + b"# newer\n")
            patch.setattr(store, "__file__", str(tmp_path / "store.py"))
        else:
            patch.setattr(*{"numba": (numba, "__version__"), "python": (sys, "version")}[upgraded], "99.0")
        assert load() == "compiler"
    assert (load(), names(cache)) == ("disk", ["kernel", "kernel"])


@pytest.mark.parametrize("home", ["read-only", "a file"])
def test_a_home_that_cannot_be_written(home, tmp_path, monkeypatch):
    monkeypatch.delenv("HODSL_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(folder := tmp_path / "home"))
    if home == "a file":
        folder.touch()
    else:
        folder.mkdir()
        monkeypatch.setattr(os, "mkdir", refusing(os.mkdir, folder, errno.EROFS))  # modes do not stop root
    with pytest.warns(UserWarning, match="cannot keep kernels in .*home"):
        assert load() == "compiler"


def test_a_full_disk(cache, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", refusing(Path.write_bytes, cache, errno.ENOSPC))
    assert (load(), names(cache)) == ("compiler", [])


def refusing(function, folder, number):
    def wrapper(path, *arguments):
        if Path(path).is_relative_to(folder):
            raise OSError(number, os.strerror(number))
        return function(path, *arguments)

    return wrapper


@pytest.mark.filterwarnings("ignore:hodsl cannot keep")
def test_an_imported_source_can_be_inspected(cache):
    code = "def twice(x):\n    return 2 * x\n"
    for state in ("empty", "filled", "unusable"):
        if state == "unusable":
            cache.chmod(0o777)
        twice = store.import_source(code).twice
        assert (twice(2), inspect.getsource(twice)) == (4, code)


def test_a_fault_in_the_source_is_raised_and_not_kept(cache):
    with pytest.raises(ZeroDivisionError):
        store.import_source("1 / 0")
    assert names(cache) == []


def test_importing_hodsl_loads_no_heavy_library_and_writes_nothing(cache):
    script = "import sys, torch; before = set(sys.modules); import hodsl; print(*sys.modules.keys() - before)"
    added = subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    heavy = {"numba", "llvmlite", "sympy", "scipy", "triton", "torch_geometric", "torch_scatter", "torch._dynamo"}
    assert "hodsl" in added.split()
    assert not heavy & set(added.split())
    assert not cache.exists()
