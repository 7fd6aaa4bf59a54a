"""Compiles a kernel's source, keeping the machine code on disk for later processes."""

import atexit
import functools
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from hodsl.backends.source import digest

_lock = threading.Lock()


@functools.cache
def _toolchain() -> str:
    """What a kernel's machine code depends on, besides its source and the CPU, which Numba checks itself."""
    helpers = [Path(__file__).with_name(name).read_text("utf-8") for name in ("lanes.py", "vectors.py")]
    return digest(repr([*helpers, sys.version, *map(importlib.metadata.version, ("numba", "llvmlite"))]))


@functools.cache
def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("HODSL_CACHE_DIR") or Path(home, "hodsl"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="hodsl-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def compile_kernel(code: str, function: str) -> Any:
    name = f"kernel_{digest(_toolchain() + code)}"
    path = cache_folder() / name / f"{name}.py"
    with _lock:
        try:
            return getattr(_import(path, code), function)
        except Exception:  # a damaged entry; a fault in the code itself comes up again
            shutil.rmtree(path.parent, ignore_errors=True)
            return getattr(_import(path, code), function)


def _import(path: Path, code: str) -> Any:
    # One function with one signature to a file, replaced whole: Numba's cache is then safe between processes.
    if not path.exists() or path.read_bytes() != code.encode():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(code.encode())
        os.replace(draft.name, path)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    exec(compile(code, path, "exec"), vars(module))
    return module
