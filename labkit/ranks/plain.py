"""Is a call plain: sure to need nothing that `import torch` does not load?

Such a call need not wait for the template to import FSDP, DTensor and the compiler. In doubt the answer is no. A wrong
yes would only be slow, since each rank would then import them itself.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from labkit.ranks import packing

_LOADED_WITH_TORCH = re.compile(
    r"torch(\.(autograd|cuda|functional|random|nn\.(functional|init|modules|parameter))(\..+)?)?"
    r"|torch\.distributed(\.distributed_c10d)?|numpy(\..+)?|labkit\.ranks\.context"
)
_MOST_VALUES = 2000
_UNKNOWN = object()


def is_plain(*values: Any) -> bool:
    """Follow everything that these values hold and that their code names."""
    seen: dict[int, Any] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        try:
            waiting += _leads_to(value)
        except Exception:  # an empty closure cell, or an object that resents being looked at
            return False
        if value is _UNKNOWN or len(seen) + len(waiting) > _MOST_VALUES:
            return False
    return True


def _leads_to(value: Any) -> Iterable[Any]:
    if isinstance(value, types.ModuleType):  # its attributes could be reached under any name
        return () if value.__name__ in sys.stdlib_module_names else [_UNKNOWN]
    if isinstance(value, list | tuple | set | frozenset | dict):
        return [*(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if not isinstance(value, type | types.FunctionType):
        return type(value), getattr(value, "__dict__", None), getattr(value, "__wrapped__", None)
    package = value.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or _comes_with_torch(value.__module__):
        return [_UNKNOWN] * (value.__name__ in ("compile", "import_module"))
    if package in ("torch", "labkit") or (not packing.travels(value.__module__) and _caller_has_more()):
        return [_UNKNOWN]  # the ranks import that module, and it may be what imported the rest of torch here
    if isinstance(value, type):
        return *value.__bases__, *vars(value).values()
    return value.__defaults__, value.__kwdefaults__, *_named_by(value)


def _comes_with_torch(module: str) -> bool:
    """The listed modules do, and so do those in which the tensor itself is defined, with their submodules."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", object)
    homes = tuple(f"{kind.__module__}." for kind in tensor.__mro__ if kind.__module__ != "torch")
    return f"{module}.".startswith(homes) or bool(_LOADED_WITH_TORCH.fullmatch(module))


def _caller_has_more() -> bool:
    return "torch.distributed.tensor" in sys.modules  # FSDP and the compiler import it too


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    enclosed = {name: cell.cell_contents for name, cell in cells}
    for root, *attributes in _paths(function.__code__):
        value = enclosed.get(root, function.__globals__.get(root)) if root else _UNKNOWN
        for attribute in attributes:
            if value is sys.modules["labkit"]:  # its names load on first use
                value = None if attribute in ("device", "split") else _UNKNOWN
            elif isinstance(value, types.ModuleType):
                value = vars(value).get(attribute, _UNKNOWN)
        yield value


@functools.lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> frozenset[tuple[str, ...]]:
    """`("torch", "nn", "Linear")` for each dotted name that the code reads, and `("",)` for an import."""
    paths: list[list[str]] = []
    open_path = False
    for step in dis.get_instructions(code):
        if open_path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            open_path = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "IMPORT_NAME")
            if open_path:
                paths.append(["" if step.opname == "IMPORT_NAME" else step.argval])
    inner = (_paths(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(map(tuple, paths)).union(*inner)
