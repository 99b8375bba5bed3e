"""A pod lab: network namespaces on a bridge, each pod with its own host name, hosts file, /dev/shm and PID 1."""

import contextlib
import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.lab.dns import Dns
from tests.lab.processes import PYTHONS, ROOT, Process, environment, until

_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000
_SET_UP = """
mount --bind "$1/hosts" /etc/hosts; mount --bind "$1/resolv.conf" /etc/resolv.conf
mount -t tmpfs -o size="$3" shm /dev/shm; hostname "$2"; shift 3; exec "$@"
"""
_numbers = itertools.count()


def sh(*argv, **options):
    result = subprocess.run(
        [str(word) for word in argv], env=environment({}), capture_output=True, text=True, **options
    )
    assert result.returncode == 0, f"{argv}: {result.stderr}"
    return result.stdout


def isolate():
    """Moves this process into an empty network, so that no packet can leave. Gives the reason if it cannot."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    missing = [
        tool
        for tool in ("ip", "nft", "unshare", "nsenter", "setpriv")
        if not shutil.which(tool, path=environment({})["PATH"])
    ]
    if missing:
        return f"the pod lab needs {', '.join(missing)}"
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return "the pod lab needs root, to make network namespaces"
    sh("ip", "link", "set", "lo", "up")
    return None


def hide_other_jobs(own_folder):
    """Gives this process temporary folders of its own, so that `status` finds no launcher but the tests'."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    sh("mount", "--make-rprivate", "/")
    needed = [Path(path).resolve() for path in (own_folder, ROOT, sys.prefix, tempfile.gettempdir(), *PYTHONS)]
    for shared in map(Path, ("/var/tmp", "/tmp")):
        private = Path(tempfile.mkdtemp(dir=own_folder))
        private.chmod(0o1777)
        for name in {path.relative_to(shared).parts[0] for path in needed if shared in path.parents}:
            (private / name).mkdir()
            sh("mount", "--bind", shared / name, private / name)
        sh("mount", "--rbind", private, shared)


def pytorchjob(rank, size, job="bert"):
    """What the Kubeflow operator gives a pod."""
    plain = {"MASTER_ADDR": f"{job}-master-0", "MASTER_PORT": 23456, "RANK": rank, "WORLD_SIZE": size}
    return plain | {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}


def elastic(nnodes, job="el"):
    endpoint = {"PET_RDZV_ENDPOINT": f"{job}-worker-0:23456", "PET_RDZV_BACKEND": "c10d", "PET_NNODES": nnodes}
    return endpoint | {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}


class Container(Process):
    @property
    def main(self):
        """Its PID 1."""
        return until(lambda: psutil.Process(self.popen.pid).children(), self.__repr__)[0]


class Pod:
    def __init__(self, lab, name, own_entry, shm):
        self.lab, self.name, self._shm = lab, name, shm
        number = next(_numbers)
        self.address, self._link = lab.address(next(lab.host_numbers)), f"veth{number}"
        self.folder = Path(tempfile.mkdtemp(prefix="pod"))
        self.containers = []
        own = self.address if own_entry is True else own_entry
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n" + (f"{own} {name}\n" if own else ""))
        (self.folder / "resolv.conf").write_text(f"nameserver {lab.address(1)}\noptions timeout:1 attempts:1\n")
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, env=environment({}))
        until(lambda: os.readlink(f"/proc/{self._holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        sh("ip", "link", "add", "name", self._link, "type", "veth", "peer", "name", "eth0", "netns", self._holder.pid)
        sh("ip", "link", "set", self._link, "master", lab.bridge, "up")
        steps = ["link set lo up", f"addr add {self.address}{lab.mask} dev eth0", "link set eth0 up"]
        self.sh("ip", "-batch", "-", input="\n".join(steps))

    def sh(self, *argv, **options):
        return sh("nsenter", "-t", self._holder.pid, "-n", *argv, **options)

    def run(self, *argv, prefix=(), **env):
        """Starts a container with `argv` as PID 1."""
        prefix = ["setpriv", "--pdeathsig=KILL", *prefix]  # even a killed test run leaves nothing behind
        enter = [*prefix, "nsenter", "-t", self._holder.pid, "-n", "unshare", "-mupf", "--mount-proc", "--kill-child"]
        self._env = {"TMPDIR": self.folder, **env}
        command = [*enter, "sh", "-ec", _SET_UP, "-", self.folder, self.name, self._shm, *argv]
        container = Container(command, self._env, self.lab.folder, self.lab.folder / f"{self.name}-{next(_numbers)}")
        container.pod = self
        self.containers.append(container)
        return container

    def exec(self, *argv):
        """As `kubectl exec`."""
        main = next(container for container in reversed(self.containers) if isinstance(container, Container)).main
        command = ["nsenter", "-t", main.pid, "-m", "-u", "-p", "-n", f"--wd={self.lab.folder}", *argv]
        process = Process(command, self._env, self.lab.folder, self.lab.folder / f"exec-{next(_numbers)}")
        self.containers.append(process)
        process.wait()
        return process

    def publish(self):
        self.lab.dns.records[self.name] = self.address

    def firewall(self, *rules, hook="input"):
        """Replaces the pod's rules; none opens it."""
        chain = "".join(f"{rule}\n" for rule in rules)
        self.sh(
            "nft",
            "-f",
            "-",
            input=f"flush ruleset\ntable inet lab {{\nchain c {{\ntype filter hook {hook} priority 0\n{chain}}}\n}}\n",
        )

    def unplug(self):
        sh("ip", "link", "set", self._link, "nomaster")

    def plug_in(self):
        sh("ip", "link", "set", self._link, "master", self.lab.bridge)

    def crash(self):
        """Every process dies at once, and the kernel closes their connections."""
        for container in self.containers:
            if container.running:
                container.signal(signal.SIGKILL)
                container.wait()

    def delete(self):
        if self._holder.returncode is None:
            for container in self.containers:
                container.kill()
            if self.lab.dns.records.get(self.name) == self.address:
                del self.lab.dns.records[self.name]
            sh("ip", "link", "del", self._link)
            self._holder.communicate()
            shutil.rmtree(self.folder)


class Lab:
    """Needs a process that `isolate` has moved."""

    def __init__(self, folder, ipv6=False):
        self.folder, self.pods, self.host_numbers = folder, [], itertools.count(2)
        self.bridge = f"br{next(_numbers)}"
        self.address = (lambda n: f"fd00:77::{n:x}") if ipv6 else (lambda n: f"10.77.{n // 250}.{n % 250 or 250}")
        self.mask = "/64 nodad" if ipv6 else "/16"
        # A bridge with no address of its own takes a port's, and changes it as pods come and go.
        steps = [
            f"link add name {self.bridge} address 02:00:00:00:00:01 type bridge mcast_snooping 0",
            f"addr add {self.address(1)}{self.mask} dev {self.bridge}",
            f"link set {self.bridge} up",
        ]
        sh("ip", "-batch", "-", input="\n".join(steps))
        self.dns = Dns(self.address(1))

    def pod(self, name, published=True, own_entry=True, shm="1g"):
        """`own_entry` is what the hosts file says of the pod's name: its address, another, or nothing."""
        self.pods.append(pod := Pod(self, name, own_entry, shm))
        if published:
            pod.publish()
        return pod

    def job_pods(self, size, **options):
        return [self.pod(f"bert-worker-{rank - 1}" if rank else "bert-master-0", **options) for rank in range(size)]

    def job(self, size, *argv, pods=None, **env):
        """Starts a PyTorchJob with `ptlaunch ARGV` in every pod."""
        pods = pods or self.job_pods(size)
        return [pod.run("ptlaunch", *argv, **pytorchjob(rank, size) | env) for rank, pod in enumerate(pods)]

    def close(self):
        """Whatever fails, the next test needs the addresses."""
        with contextlib.ExitStack() as steps:
            steps.callback(sh, "ip", "link", "del", self.bridge)
            steps.callback(self.dns.close)
            for pod in reversed(self.pods):
                steps.callback(pod.delete)
