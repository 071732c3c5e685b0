"""numpy's arrays and scalars as values. numpy is imported only when one is decoded.

A token is a tag, the dtype, the shape and the array's own bytes. A small array's bytes are in
base64. In a large one, each byte that a token cannot hold is raised by SHIFT and marked in a
bitmap, which numpy does several times faster.
"""

from __future__ import annotations

import sys
from binascii import a2b_base64, b2a_base64
from importlib import import_module
from typing import Any, Sequence

from sshmr.worker.errors import Refusal

TAGS = SCALAR, SMALL, LARGE = b"GAB"
LARGE_BYTES = 1 << 13
CHUNK_BYTES = 1 << 17  # fits the processor's cache
SHIFT = 32
_FIRST_UNSAFE, _UNSAFE = 9, 5  # TAB to CR
_STRING_OPTIONS = "na_object", "coerce"


def library(name: str) -> Any:
    try:
        return sys.modules.get(name) or import_module(name)
    except ImportError:
        message = f"a value needs {name}, which is not installed where it arrived"
        fix = f"the library's results need {name} on this machine; hosts need --with {name}"
        raise Refusal(message, next=fix) from None


def is_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and isinstance(value, sys.modules["numpy"].generic)


def is_plain(value: Any) -> bool:
    """Whether it is an array or a scalar that its bytes and its dtype's name describe in full."""
    kind = type(value)
    if kind.__module__ != "numpy" or not (kind.__name__ == "ndarray" or is_scalar(value)):
        return False
    dtype = value.dtype  # other packages' numbers, such as bfloat16, have the kind of raw bytes
    return bool(dtype.kind in "biufcmMSUV" and dtype.names is None and dtype.isbuiltin != 2)


def is_by_columns(value: Any) -> bool:
    """Whether it is a plain array in Fortran's order, which it keeps by travelling transposed."""
    return is_plain(value) and bool(value.flags.fnc)


def to_python(scalar: Any) -> Any:
    """The equal Python object, or the scalar itself where there is none."""
    if scalar.dtype.kind in "mM":
        # item() gives a bare count for nanoseconds, and None for NaT.
        fine = "ns" in scalar.dtype.str
        coarse = scalar.astype(scalar.dtype.kind + "8[us]") if fine else scalar
        equal = coarse.item()
        return equal if coarse == scalar and not isinstance(equal, int) else scalar
    if type(scalar).__name__ == "longdouble" and float(scalar) == scalar:
        return float(scalar)
    return scalar.item()


def _bytes_of(value: Any) -> tuple[Any, Any]:
    """The value as an array, and as a flat array of bytes."""
    numpy = library("numpy")
    array = numpy.asarray(value, order="C")
    return array, array.reshape(-1).view("u1") if array.nbytes else numpy.empty(0, "u1")


def to_buffer(value: Any) -> tuple[bool, str, tuple[int, ...], Any]:
    """The arguments of `from_buffer`."""
    from pickle import PickleBuffer

    array, flat = _bytes_of(value)
    return is_scalar(value), array.dtype.str, array.shape, PickleBuffer(flat)


def from_buffer(scalar: bool, dtype: str, shape: tuple[int, ...], buffer: Any) -> Any:
    numpy = library("numpy")
    if len(buffer):
        array = numpy.frombuffer(buffer, dtype).reshape(shape)  # which refuses object dtypes
    elif 0 in shape or not numpy.dtype(dtype).itemsize:
        array = numpy.empty(shape, dtype)
    else:
        raise ValueError("an array has no data")
    if scalar:
        return array[()]
    return array if array.flags.writeable else array.copy()


def encode(value: Any) -> bytes:
    scalar = type(value).__name__ != "ndarray"
    array = library("numpy").asarray(value)
    head = f"{array.dtype.str} {','.join(map(str, array.shape))} ".encode()
    if scalar or array.nbytes < LARGE_BYTES:
        body = b2a_base64(array.tobytes(), newline=False)
        return b"%c%b%b" % (SCALAR if scalar else SMALL, head, body)
    numpy, flat = library("numpy"), _bytes_of(array)[1]
    shifted, bitmap = [], []
    for start in range(0, len(flat), CHUNK_BYTES):
        chunk = flat[start : start + CHUNK_BYTES]
        unsafe = chunk - numpy.uint8(_FIRST_UNSAFE) < _UNSAFE  # lower bytes wrap around
        shifted.append(chunk + unsafe.view("u1") * numpy.uint8(SHIFT))
        bitmap.append(numpy.packbits(unsafe))
    marks = b2a_base64(b"".join(bitmap), newline=False)
    return b"".join([b"%c" % LARGE, head, marks, b" ", *shifted])


def decode(token: Any) -> Any:
    """Decodes a token, which is bytes or a `FileRange`."""
    middle = token.index(b" ")
    start = token.index(b" ", middle + 1) + 1
    tag, sizes = token[:1][0], token[middle + 1 : start - 1]
    shape = tuple(map(int, sizes.split(b","))) if sizes else ()
    if tag == LARGE:
        numpy, body = library("numpy"), token.index(b" ", start) + 1
        bitmap = numpy.frombuffer(a2b_base64(token[start : body - 1]), "u1")
        buffer = numpy.unpackbits(bitmap, count=len(token) - body)
        for at in range(0, len(buffer), CHUNK_BYTES):
            shifted = numpy.frombuffer(token[body + at : body + at + CHUNK_BYTES], "u1")
            chunk = buffer[at : at + CHUNK_BYTES]
            numpy.subtract(shifted, chunk * numpy.uint8(SHIFT), out=chunk)
    else:
        buffer = bytearray(a2b_base64(token[start:]))
    return from_buffer(tag == SCALAR, token[1:middle].decode(), shape, buffer)


def take_apart(value: Any) -> tuple[Any, ...]:
    """Gives `build` the parts of records, and of arrays of objects or of strings of any length."""
    numpy, dtype = library("numpy"), value.dtype
    if dtype.names is not None:
        array, names = numpy.asarray(value), dtype.names
        fields = [array[name] for name in names]
        if dtype != _record_dtype(names, fields, array.ndim):  # it has gaps or titles
            offsets = [dtype.fields[name][1] for name in names]
            titles = [(*dtype.fields[name], None)[2] for name in names]
            names = {"names": names, "offsets": offsets, "titles": titles}
            names.update(itemsize=dtype.itemsize, aligned=dtype.isalignedstruct)
        return "record" if is_scalar(value) else "records", array.shape, names, *fields
    if dtype.kind == "T" and dtype != numpy.dtype("T"):
        options = {name: getattr(dtype, name) for name in _STRING_OPTIONS if hasattr(dtype, name)}
        return "strings", value.shape, options, value.reshape(-1).tolist()
    if dtype.kind in "OT":
        return dtype.kind, value.shape, *value.reshape(-1).tolist()
    raise Refusal(f"an array cannot have the dtype {dtype}", next="convert it with astype()")


def _record_dtype(names: Any, fields: Sequence[Any], dimensions: int) -> Any:
    """Makes a record's dtype. `names` are the fields' names, or a dict with their layout."""
    formats = [(field.dtype, field.shape[dimensions:]) for field in fields]
    layout = names if isinstance(names, dict) else {"names": names}
    return library("numpy").dtype({**layout, "formats": formats})


def build(parts: Sequence[Any]) -> Any:
    numpy = library("numpy")
    kind, shape, *items = parts
    if kind in ("O", "T"):
        array = numpy.empty(len(items), kind)
        for index, item in enumerate(items):  # one by one, or a list would become a dimension
            array[index] = item
        return array.reshape(shape)
    if kind == "strings":
        return numpy.array(items[1], numpy.dtypes.StringDType(**items[0])).reshape(shape)
    names, *fields = items
    array = numpy.zeros(shape, _record_dtype(names, fields, len(shape)))
    for name, field in zip(array.dtype.names, fields):
        array[name] = field
    return array[()] if kind == "record" else array
