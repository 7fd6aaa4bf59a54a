"""Stands in for a GPU's driver, so that Triton dispatches and compiles as it would for a card, and runs nothing."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from hodsl.backends.choice import BACKENDS

SHARED_MEMORY = 232_448  # bytes for one block of an H100


def install(on_launch: Callable[..., None] | None = None) -> None:
    """From now on `backend="triton"` takes CPU tensors, and leaves its results unwritten.

    `on_launch` is given the source of each kernel that is launched, its grid and its arguments.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton's interpreter launches nothing; unset TRITON_INTERPRET")

    def launcher(source: Any, metadata: Any) -> Callable[..., None]:
        if on_launch is None:
            return lambda *arguments: None
        return lambda *arguments: on_launch(source, arguments[:3], arguments[9:])  # Triton's own lie between

    target = GPUTarget("cuda", 90, 32)
    utilities = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY},
        load_binary=lambda *binary: ("module", "function", 0, 0, 1024),  # the last is the most threads in a block
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        launcher_cls=launcher,
        utils=utilities,
    )
    triton.runtime.driver.set_active(driver)
    BACKENDS["triton"] = BACKENDS["triton"]._replace(obstacle=lambda device: None)
