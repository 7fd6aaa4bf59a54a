"""The version of what modules and tensors put in a pickle."""

from typing import Any

from hodsl.errors import HodslError

FORMAT = 1


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return {**state, "hodsl_format": FORMAT}


def check_format(state: dict[str, Any]) -> None:
    if (found := state.pop("hodsl_format")) > FORMAT:
        raise HodslError(
            f"this was saved in format {found} by a newer hodsl, and this one reads up to {FORMAT}; upgrade"
        )
