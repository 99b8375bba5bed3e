"""Tests on a real cluster. Every command that reaches one comes from a variable, and none has a default."""

import os
import shlex
import subprocess

import pytest

from tests.lab.processes import ROOT

# The command must name its own kubeconfig: neither KUBECONFIG nor ~/.kube/config is ever used.
ENV = os.environ | {"KUBECONFIG": os.devnull}


def command(variable):
    if not os.environ.get(variable):
        pytest.exit(f"set {variable}; docs/testing.md says to what", returncode=2)
    words = shlex.split(os.environ[variable])

    def run(*argv, check=True, input=None):
        result = subprocess.run(
            [*words, *map(str, argv)], cwd=ROOT, env=ENV, input=input or "", text=True, capture_output=True, timeout=600
        )
        assert result.returncode == 0 or not check, result.stdout + result.stderr
        return result.stdout

    run.words = words
    return run
