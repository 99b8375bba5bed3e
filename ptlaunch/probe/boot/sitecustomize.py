"""Python imports this at start-up, since the launcher puts its folder on PYTHONPATH. It then steps aside."""

import _signal  # type: ignore[import-not-found]
import os
import sys

_PACKAGE = "_ptlaunch_probe"


def _start_probe(folder: str) -> None:
    """The probe's imports are its own: they find no module of the user's, and none of them stays to hide one.

    Only `threading` stays, since Python must not have two. Built-in modules come before the user's anyway.
    """
    path, known = sys.path[:], {*sys.modules, *sys.builtin_module_names, "threading"}
    package = type(sys)(_PACKAGE)
    try:
        _signal.set_wakeup_fd(_signal.set_wakeup_fd(-1))  # which raises in a subinterpreter
        library = os.path.dirname(os.__file__)
        sys.path[:] = [entry for entry in path if entry == library or entry.endswith("lib-dynload")]
        package.__spec__ = type(sys.__spec__)(_PACKAGE, None, is_package=True)
        package.__path__ = [folder]
        sys.modules[_PACKAGE] = package
        __import__(f"{_PACKAGE}.reporter", fromlist=["start"]).start()
    except Exception:
        pass
    finally:
        sys.path[:] = path
        borrowed = [name for name in sys.modules if name not in known and not name.startswith(_PACKAGE)]
        vars(package)["_borrowed"] = [sys.modules.pop(name) for name in borrowed]


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]
_start_probe(os.path.dirname(_here))
if __name__ == "sitecustomize":
    # The user's own, if there is one. If not, `site` expects and ignores this very ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
