"""Encodes what a function returns or raises: by the codec if it can, and else as a pickle.

The pickle is only bytes to the codec. A caller loads it if it trusts the host, and not otherwise.
"""

from __future__ import annotations

import io
import sys
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType

from sshmr.worker.codec.values import encode_value
from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling.namespaces import registry
from sshmr.worker.unpickling.settings import same_versions

PICKLED = b"K"  # before the encoded reason, pickle and versions. No value starts so


class ToPickle:
    """Marks a value that is to be pickled, although the codec may know its types."""

    def __init__(self, value: object) -> None:
        self.value = value


def encode_result(value: object) -> bytes:
    try:
        return encode_value(value)
    except Refusal as refusal:
        reason, value = refusal.message, value.value if type(value) is ToPickle else value
    import cloudpickle

    tokens = {id(kind): token for token, kind in registry.classes.items()}
    script = vars(sys.modules["__main__"])
    kinds: set[type] = set()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, thing: object) -> str | None:
            """The script's classes and functions go home by name, to be the caller's own again."""
            kinds.add(type(thing))
            is_scripts = type(thing) is FunctionType and script.get(thing.__name__) is thing
            return thing.__name__ if is_scripts else tokens.get(id(thing))  # type: ignore[attr-defined]

    try:
        Pickler(file := io.BytesIO(), 5).dump(value)
    except Exception as error:  # whatever an object's own __reduce__ raises
        raise Refusal(f"the result cannot be pickled: {error}") from None
    magic, versions = MAGIC_NUMBER * (CodeType in kinds), dict(same_versions(kinds))
    return PICKLED + encode_value((reason, file.getvalue(), magic, versions))
