"""Python imports this at start-up, since the launcher puts its folder on PYTHONPATH. It then steps aside."""

import os
import sys


def _start_probe(folder: str) -> None:
    try:
        from importlib import import_module, machinery

        package = type(sys)("_ptlaunch_probe")
        package.__spec__ = machinery.ModuleSpec(package.__name__, None, is_package=True)
        package.__path__ = [folder]
        sys.modules[package.__name__] = package
        import_module("_ptlaunch_probe.reporter").start()
    except Exception:
        pass


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]
_start_probe(os.path.dirname(_here))
if __name__ == "sitecustomize":
    # The user's own, if there is one. If not, `site` expects and ignores this very ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
