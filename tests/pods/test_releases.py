"""A node of this release meets one with an earlier version of the protocol, with either as the lead."""

import subprocess

import pytest

from ptlaunch import __version__
from tests.lab.pods import pytorchjob
from tests.lab.processes import ROOT, patched

RELEASES = ["1f30203", "f16b6b4"]


@pytest.fixture(scope="module", params=RELEASES)
def earlier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", request.param, "ptlaunch"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    check = f"import ptlaunch; assert ptlaunch.__file__.startswith({str(folder)!r})"
    return patched(f"import sys; sys.path.insert(0, {str(folder)!r}); {check}")


@pytest.mark.parametrize("earlier_rank", [0, 1], ids=["earlier-lead", "earlier-member"])
@pytest.mark.quick
def test_they_refuse_each_other_and_the_later_names_both_releases(lab, script, earlier, earlier_rank):
    path, env = script("say('trains')"), {"KUBERNETES_SERVICE_HOST": None}
    lead, member = (
        pod.run(*(earlier if rank == earlier_rank else ["ptlaunch"]), "--per-node", path, **pytorchjob(rank, 2) | env)
        for rank, pod in enumerate(lab.job_pods(2))
    )
    member.fails(78, "version-skew")
    (lead if earlier_rank else member).says(f"runs ptlaunch 0.2.0 or earlier, and this node runs {__version__}")
    lead.says(r"warning\[version-skew\]")
    assert lead.out == member.out == ""
