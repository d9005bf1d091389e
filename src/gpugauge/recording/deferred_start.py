"""Starts recording in a process of `gpugauge run` at the last moment before it could reach a GPU.

That moment is its first import from outside the standard library, or of ctypes. Any earlier, and numpy would
be loaded before the program has set its variables, and in every small helper process too.
"""

import builtins
import os
import sys
from typing import Any

from gpugauge.recording.settings import VARIABLE, Settings

# The recorder imports these itself, which it cannot do while one is half loaded.
_NEEDED = ("numpy", "pyarrow", "msgspec", "ctypes", "gpugauge", "cuda", "pynvml")
# The standard library tries these, which are Jython's or the like.
_NOT_THIRD_PARTY = ("org", "java", "__main__", "sitecustomize", "usercustomize", "apport_python_hook")


def arm() -> None:
    if VARIABLE in os.environ:
        _Trigger().install()


class _Trigger:
    def __init__(self) -> None:
        self._settings = os.environ[VARIABLE]
        self._import = builtins.__import__
        self._hook = self._importing
        self._busy = False
        self._process: Any = None
        self._done = False

    def install(self) -> None:
        builtins.__import__ = self._hook

    def _importing(self, name: str, *arguments: Any, **options: Any) -> Any:
        level = arguments[3] if len(arguments) > 3 else options.get("level", 0)
        if not (self._busy or self._done or level or self._process) and _may_reach_a_gpu(name):
            self._step(self._start)
        module = self._import(name, *arguments, **options)
        if self._process and not (self._busy or self._done) and _is_loaded("torch"):
            self._step(self._process.follow_torch)
            self._finish()
        return module

    def _step(self, step: Any) -> None:
        self._busy = True
        try:
            step()
        except Exception as error:
            print(f"gpugauge: this process is not fully traced. {error}", file=sys.stderr)
            self._finish()
        finally:
            self._busy = False

    def _start(self) -> None:
        import json

        from gpugauge.recording.process import RecordedProcess

        settings = Settings(*json.loads(self._settings))
        self._process = RecordedProcess(settings)
        if not settings.torch:
            self._finish()

    def _finish(self) -> None:
        self._done = True
        if builtins.__import__ is self._hook:
            builtins.__import__ = self._import


def _may_reach_a_gpu(name: str) -> bool:
    package = name.partition(".")[0]
    outside = package not in sys.stdlib_module_names and package not in _NOT_THIRD_PARTY
    return (outside or package == "ctypes") and all(_is_loaded(n) for n in _NEEDED if n in sys.modules)


def _is_loaded(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)
