"""Equal IR nodes are one object, so comparing is instant and common subexpressions share themselves."""

import weakref
from typing import Any

from hodsl.locks import fork_safe_lock

_nodes: weakref.WeakValueDictionary[tuple, Any] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


class _Interning(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = super().__call__(*args, **kwargs)
        # Floats go by their text, or 1.0 would be 1 and -0.0 would be 0.0.
        key = (cls, *(repr(value) if isinstance(value, float) else value for value in vars(node).values()))
        with _lock:
            return _nodes.setdefault(key, node)


class Interned(metaclass=_Interning):
    """The base of the IR's frozen dataclasses, which must be declared with eq=False."""

    def __reduce__(self) -> tuple:
        return type(self), tuple(getattr(self, name) for name in self.__dataclass_fields__)  # type: ignore[attr-defined]
