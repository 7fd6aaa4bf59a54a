"""Compiles the Triton kernels that the tests launched, for real cards, with no GPU.

`HODSL_TEST_KERNELS=FOLDER pytest` notes them there, and `python -m tests.triton_binaries FOLDER` compiles them.
"""

import json
import linecache
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from hodsl.backends.source import digest, load

ARCHITECTURES = (80, 90)
TYPES = {
    torch.bool: "u1",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def note_launches(folder):
    """Notes every launch in the interpreter from now on."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.__getitem__

    def noting(kernel, grid):
        def launch(*arguments, **options):
            code = "".join(linecache.getlines(kernel.fn.__code__.co_filename))
            types = [f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else value for value in arguments]
            names = [digest(code), *(kind for kind in types if isinstance(kind, str))]
            text = json.dumps({"code": code, "function": kernel.fn.__name__, "types": types, "options": options})
            Path(folder, f"{digest(repr(names))}.json").write_text(text)
            return run(kernel, grid)(*arguments, **options)

        return launch

    Path(folder).mkdir(parents=True, exist_ok=True)
    InterpretedFunction.__getitem__ = noting


def compile_launch(path, architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    launch = json.loads(path.read_text())
    kernel = load(launch["code"], launch["function"], {"__name__": __name__})
    given = dict(zip(kernel.params, launch["types"], strict=True))
    constants = {parameter.name: value for parameter, value in given.items() if parameter.is_constexpr}
    signature = {parameter.name: kind if isinstance(kind, str) else "i32" for parameter, kind in given.items()}
    aligned = {(p.num,): [["tt.divisibility", 16]] for p, kind in given.items() if isinstance(kind, str)}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), launch["options"])


def faults(path):
    found = []
    for architecture in ARCHITECTURES:
        try:
            assembly = compile_launch(path, architecture).asm
            assert assembly["cubin"]
            assert not re.search(r"^\s*(@\S+\s+)?(atom|red)\.", assembly["ptx"], re.MULTILINE), "it uses atomics"
        except Exception as error:
            found.append(f"{path}, sm_{architecture}: {error!r}")
    return found


def main(folder):
    import triton

    paths = sorted(Path(folder).glob("*.json"))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        found = [fault for each in pool.map(faults, paths) for fault in each]
    print(*found, f"Triton {triton.__version__}: {len(paths)} kernels, {len(found)} faults", sep="\n")
    return bool(found) or not paths


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
