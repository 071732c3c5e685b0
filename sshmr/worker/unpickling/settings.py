"""The settings of the caller's process that change what code computes, and so hold in its tasks.

The caller reads them, and the job's pickle passes them to `apply`. Only values other
than the defaults travel, so a task imports no module for a setting that nobody has changed.
A package's version cannot be set, so its objects are refused where it differs.
"""

from __future__ import annotations

import json
import os
import sys
import time
import warnings
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from operator import attrgetter
from typing import Any, Callable, Dict, Iterable, NamedTuple

from sshmr.worker.errors import Failure, Refusal

Values = Dict[str, object]
_STABLE = ("numpy", "pandas", "joblib", "cloudpickle", "sshmr")  # in the objects that travel
_DISPLAY: Values = {"precision": 6, "float_format": None, "max_rows": 60, "max_colwidth": 50}
_NOT_STYLE = "backend", "backend_fallback", "interactive", "path.effects"
_LOCALE_PARTS = "LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"


class Setting(NamedTuple):
    read: Callable[[Any], Values]  # both are given the module
    write: Callable[[Any, Values], object]
    defaults: Values


def _read_decimal(decimal: Any) -> Values:
    context = decimal.getcontext()
    values = {name: getattr(context, name) for name in SETTINGS["decimal"].defaults}
    return {**values, "traps": sorted(trap.__name__ for trap, on in context.traps.items() if on)}


def _write_decimal(decimal: Any, values: Values) -> None:
    context = decimal.getcontext()
    for name, value in values.items():
        if isinstance(value, list):
            value = {trap: trap.__name__ in value for trap in context.traps}
        setattr(context, name, value)


def _read_style(matplotlib: Any) -> Values:
    """As JSON, since a host may lack the package."""

    def plain(value: Any) -> object:
        return value.by_key() if hasattr(value, "by_key") else value.tolist()

    defaults, own = dict.copy(matplotlib.rcParamsDefault), dict.items(matplotlib.rcParams)
    style = {k: v for k, v in own if k not in _NOT_STYLE and repr(v) != repr(defaults.get(k, v))}
    return {"style": json.dumps(style, default=plain)}


def _write_style(matplotlib: Any, values: Any) -> None:
    matplotlib.rcdefaults()
    for key, value in json.loads(values["style"]).items():
        matplotlib.rcParams[key] = matplotlib.cycler(**value) if isinstance(value, dict) else value


SETTINGS = {  # each name starts with its module
    "decimal": Setting(
        _read_decimal,
        _write_decimal,
        {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999, "clamp": 0,
         "capitals": 1, "traps": ["DivisionByZero", "InvalidOperation", "Overflow"]},
    ),
    "numpy errors": Setting(
        lambda numpy: numpy.geterr(),
        lambda numpy, values: numpy.seterr(**values),
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    ),
    "logging": Setting(
        lambda logging: {"level": logging.root.level if logging.root.handlers else logging.WARNING},
        lambda logging, values: logging.basicConfig(**values, force=True),
        {"level": 30},
    ),
    "mpmath": Setting(
        lambda mpmath: {"prec": mpmath.mp.prec},
        lambda mpmath, values: setattr(mpmath.mp, "prec", values["prec"]),
        {"prec": 53},
    ),
    "gmpy2": Setting(
        lambda gmpy2: {"precision": gmpy2.get_context().precision},
        lambda gmpy2, values: setattr(gmpy2.get_context(), "precision", values["precision"]),
        {"precision": 53},
    ),
    "matplotlib": Setting(_read_style, _write_style, {"style": "{}"}),
    "torch": Setting(
        lambda torch: {"dtype": str(torch.get_default_dtype()).partition(".")[2]},
        lambda torch, values: torch.set_default_dtype(vars(torch)[values["dtype"]]),
        {"dtype": "float32"},
    ),
    "jax": Setting(
        lambda jax: {"x64": jax.config.jax_enable_x64},
        lambda jax, values: jax.config.update("jax_enable_x64", values["x64"]),
        {"x64": False},
    ),
    "sklearn": Setting(
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, values: sklearn.set_config(**values),
        {"assume_finite": False, "transform_output": "default", "enable_metadata_routing": False},
    ),
    "numpy printing": Setting(
        lambda numpy: numpy.get_printoptions(),
        lambda numpy, values: numpy.set_printoptions(**values),
        {"precision": 8, "threshold": 1000, "linewidth": 75, "suppress": False},
    ),
    "locale": Setting(
        lambda locale: {n: locale.setlocale(getattr(locale, n)) for n in _LOCALE_PARTS},
        lambda locale, values: [locale.setlocale(getattr(locale, n), v) for n, v in values.items()],
        dict.fromkeys(_LOCALE_PARTS, "C"),
    ),
    "pandas printing": Setting(
        lambda pandas: {name: getattr(pandas.options.display, name) for name in _DISPLAY},
        lambda pandas, values: [pandas.set_option(f"display.{n}", v) for n, v in values.items()],
        _DISPLAY,
    ),
    "sys recursion": Setting(
        lambda sys: {"limit": max(1000, sys.getrecursionlimit())},
        lambda sys, values: sys.setrecursionlimit(values["limit"]),
        {"limit": 1000},
    ),
}  # fmt: skip
_INCIDENTAL = "logging", "numpy printing", "pandas printing", "matplotlib", "sys recursion"

_HOST_FILTERS = list(warnings.filters)


def changed_settings() -> dict[str, Values]:
    changed = {}
    for name, (read, _, defaults) in SETTINGS.items():
        values: Values = {}
        with suppress(KeyError, AttributeError):  # not imported, or too old to have the setting
            values = read(sys.modules[name.split()[0]])
        if own := {k: values[k] for k in defaults if values.get(k, defaults[k]) != defaults[k]}:
            changed[name] = own
    return changed


def deciding() -> list[object]:
    """For a checkpoint's key: leaves out what a notebook's user changes without a thought."""
    found: list[object] = [one for one in changed_settings().items() if one[0] not in _INCIDENTAL]
    return found + [rule for rule in warnings.filters if rule[0] == "error"]


def apply(changed: dict[str, Values], filters: list[tuple[Any, ...]]) -> None:
    """A filter's category may be given as MODULE:NAME, since the host may lack it."""
    current = changed_settings()
    for name in current.keys() | changed.keys():
        _, write, defaults = SETTINGS[name]
        undone = {key: defaults[key] for key in current.get(name, ())}
        try:
            write(import_module(name.split()[0]), {**undone, **changed.get(name, {})})
        except ImportError:  # then the job does not use the module, or fails where it does
            pass
        except Exception as error:
            raise Refusal(f"the host cannot take your {name}, {changed[name]}: {error}") from None
    own, decides = [], False
    for action, message, category, *place in reversed(filters):
        decides |= action == "error"  # any other filter is not worth an import
        with suppress(ImportError, LookupError, AttributeError):
            if isinstance(category, str):
                module, _, name = category.partition(":")
                home = import_module(module) if decides else sys.modules[module]
                category = attrgetter(name)(home)
            own.append((action, message, category, *place))
    warnings.resetwarnings()  # which also forgets what has been shown
    warnings.filters[:] = own[::-1]  # type: ignore[index]


def require(secrets: list[str], hash_seed: str) -> None:
    """Refuses code that would do without a variable of the caller's shell."""
    for name in sorted(set(secrets).difference(os.environ)):
        raise Refusal(
            f"the job's code names the variable {name}, which may be a secret and so was not sent",
            next=f"pass env={{{name!r}: os.environ[{name!r}]}}, or set it on the hosts",
        )
    if hash_seed.isdigit() and int(hash_seed):
        raise Refusal(
            f"the job's code calls hash(), and tasks have PYTHONHASHSEED=0, not {hash_seed}",
            next="set it to 0 here too, or use zlib.crc32 or hashlib",
        )


def reset() -> None:
    """Undoes `apply`, since a process may stay for another job."""
    apply({}, _HOST_FILTERS)
    time.tzset()


class SameVersion(NamedTuple):
    """Is checked as it is unpickled."""

    package: str
    version: str

    def __reduce__(self) -> tuple[Any, ...]:
        return check_version, tuple(self)


def same_versions(kinds: Iterable[type]) -> list[SameVersion]:
    tops = sorted({str(kind.__module__).partition(".")[0] for kind in kinds}.difference(_STABLE))
    return [SameVersion(top, found) for top in tops if (found := _version_of(top))]


def check_version(package: str, version: str) -> None:
    import_module(package)
    if (own := _version_of(package)) and own.partition("+")[0] != version.partition("+")[0]:
        raise Failure(
            f"an object of {package} {version} cannot be used with {package} {own}",
            next="ask for the caller's version in packages=, or pass plain values",
        )


@lru_cache(maxsize=None)
def _version_of(package: str) -> str | None:
    """None for the standard library and the caller's own modules."""
    module = sys.modules.get(package)
    if "-packages" in (getattr(module, "__file__", None) or ""):
        with suppress(ImportError):
            own = vars(module).get("__version__")
            return str(own or import_module("importlib.metadata").version(package))
    return None
