"""A container engine for the image's tests, and a base image that needs no registry."""

import contextlib
import copy
import hashlib
import json
import os
import secrets
import shutil
import ssl
import tempfile
import threading
from pathlib import Path

from building import attempt, need, run
from support import eventually, missing, running

_PODMAN_SETTINGS = """
[containers]
# podman's defaults exceed the hard limits of some machines.
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
# This network changes none of the host's interfaces or firewall rules.
netns = "slirp4netns"

[engine]
# crun refuses a kernel that mixes cgroup v1 and v2.
runtime = "runc"
"""

# podman runs one DNS server for all its networks, noted in this folder. A namespace needs its own.
# A bridge takes the lowest MAC address of its ports, so it can change as containers come and go.
# Without arp_notify, the other containers then send their DNS queries to the old address.
_NAMESPACE = [
    *("unshare", "--net", "--mount", "--propagation=slave", "sh", "-ec"),
    """
    mount --mkdir --types tmpfs networks /run/containers/networks
    ip link set lo up
    echo 1 >/proc/sys/net/ipv4/conf/all/arp_notify
    echo up
    exec sleep infinity
    """,
]

# Debian 12 has Python 3.11. As in the official slim image, there are headers but no compiler.
_SUITE = "bookworm"
_PACKAGES = "python3,python3-venv,libpython3-dev,ca-certificates"


class Engine:
    """docker if its daemon answers, else podman. It never pulls an image."""

    def __init__(self, folder):
        self._environment, self._build_flags, self._host = {}, [], []
        if shutil.which("docker") and attempt("docker", "info", timeout_s=60).returncode == 0:
            self.name = "docker"
            return
        if not shutil.which("podman"):
            missing("a running Docker engine, or podman")
        need("runc", "slirp4netns")
        self.name = "podman"
        (folder / "containers.conf").write_text(_PODMAN_SETTINGS)
        self._environment = {"CONTAINERS_CONF": str(folder / "containers.conf")}
        # The default format, OCI, has no place for a HEALTHCHECK.
        self._build_flags = ["--format=docker", "--pull=never"]

    def run(self, *arguments):
        return run(*self._host, self.name, *arguments, env=self._environment)

    def attempt(self, *arguments):
        return attempt(*self._host, self.name, *arguments, env=self._environment)

    def on_host(self, *command, **options):
        """Runs a command where the published ports are."""
        return run(*self._host, *command, **options)

    def fetch(self, url, *flags):
        """The body of a page, as the host gets it. Empty if that fails."""
        need("curl")
        curl = ["curl", "--fail", "--noproxy", "*", "--max-time", "20"]
        return attempt(*self._host, *curl, *flags, url).stdout

    def read_only(self):
        """The flags for a read-only root as Docker and Kubernetes make it, with no /tmp."""
        if self.name == "docker":
            return ["--read-only"]
        # Later versions of podman would make /dev/shm read-only too.
        return ["--read-only", "--read-only-tmpfs=false", "--tmpfs=/dev/shm:size=64m,mode=1777"]

    def has(self, image):
        return self.attempt("image", "inspect", image).returncode == 0

    def inspect(self, name):
        return json.loads(self.run("inspect", name))[0]

    def build(self, sources, base, tag):
        flags = [*self._build_flags, "--network=host", "--force-rm", f"--tag={tag}"]
        flags += [f"--file={sources}/docker/Dockerfile", f"--build-arg=BASE_IMAGE={base}"]
        if os.environ.get("PIP_INDEX_URL"):
            flags.append("--build-arg=PIP_INDEX_URL")
        return self.attempt("build", *flags, sources)

    @contextlib.contextmanager
    def start(self, image, flags=(), command=()):
        name = f"apex-replay-test-{secrets.token_hex(6)}"
        try:
            self.run("run", "--detach", "--pull=never", "--name", name, *flags, image, *command)
            yield Container(self, name)
        finally:
            self.attempt("kill", name)
            self.attempt("rm", "--force", "--volumes", name)

    @contextlib.contextmanager
    def with_networks(self):
        """An engine that may make bridges. podman gets a network namespace to keep them in."""
        if self.name == "docker":
            yield self
            return
        need("unshare", "nsenter", "ip", "iptables")
        if os.geteuid() != 0:
            missing("root, to give podman a network namespace")
        with running(_NAMESPACE) as holder:
            assert holder.stdout.readline() == "up\n", holder.stderr.read()
            engine = copy.copy(self)
            engine._host = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
            yield engine

    @contextlib.contextmanager
    def api(self):
        """The environment in which docker-compose finds this engine."""
        if self.name == "docker":
            yield {}
            return
        with tempfile.TemporaryDirectory() as folder:
            socket = Path(folder, "api")
            service = ["podman", "--log-level=fatal", "system", "service", "--time=0"]
            environment = os.environ | self._environment
            with running([*self._host, *service, f"unix://{socket}"], env=environment):
                eventually(socket.exists)
                yield {"DOCKER_HOST": f"unix://{socket}"}

    @contextlib.contextmanager
    def checking_health(self, prefix):
        """Runs new containers' health checks, which podman schedules only under systemd."""
        ended = threading.Event()

        def check():
            new = [f"--filter=name={prefix}", "--filter=health=starting"]
            while self.name == "podman" and not ended.wait(1):
                for container in self.attempt("ps", "--quiet", *new).stdout.split():
                    self.attempt("healthcheck", "run", container)

        thread = threading.Thread(target=check)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @contextlib.contextmanager
    def disposable(self, base):
        """A labelled copy of `base`. Stages built on it inherit the label, and go when it does."""
        token = secrets.token_hex(6)
        tag, label = f"localhost/apex-replay-test-base:{token}", f"apex-replay-test={token}"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "Dockerfile").write_text(f"FROM {base}\nLABEL {label}\n")
            self.run("build", *self._build_flags, f"--tag={tag}", folder)
        try:
            yield tag
        finally:
            self.run("image", "prune", "--force", f"--filter=label={label}")
            self.run("rmi", tag)


class Container:
    def __init__(self, engine, name):
        self.engine, self.name = engine, name

    def wait_until_listening(self):
        def said():
            logs = self.engine.attempt("logs", self.name)
            assert self.engine.inspect(self.name)["State"]["Running"], logs.stderr
            return logs.stdout.strip()

        return eventually(said, timeout_s=60)

    def address(self):
        (network,) = self.engine.inspect(self.name)["NetworkSettings"]["Networks"].values()
        return network["IPAddress"]

    def python(self, code):
        return self.engine.run("exec", self.name, "python", "-c", code)

    def check_health(self):
        """Runs the image's HEALTHCHECK by hand: podman schedules it only under systemd."""
        kind, *command = self.engine.inspect(self.name)["Config"]["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.engine.attempt("exec", self.name, *command)


def stand_in_base(engine):
    """A minimal Debian with Python, which trusts what this machine trusts. Kept for later runs."""
    bundle = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    trusted = Path(bundle).read_bytes() if bundle else b""
    digest = hashlib.sha256(f"{_SUITE} {_PACKAGES}".encode() + trusted).hexdigest()
    tag = f"localhost/apex-replay-stand-in-base:{digest[:12]}"
    if engine.has(tag):
        return tag
    need("debootstrap", "apt-get", "tar")
    if os.geteuid() != 0:
        missing("root to run debootstrap, or a local Python image named in BASE_IMAGE")
    with tempfile.TemporaryDirectory() as folder:
        root, archive = Path(folder, "root"), Path(folder, "root.tar")
        run("debootstrap", "--variant=minbase", f"--include={_PACKAGES}", _SUITE, root, *_mirror())
        if trusted:
            (root / "etc/ssl/host.pem").write_bytes(trusted)
            (root / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/host.pem\n")
        run("tar", "--create", "--exclude=*.deb", "--file", archive, "--directory", root, ".")
        engine.run("import", "--change=ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", archive, tag)
    return tag


def _mirror():
    """The Debian mirror that apt uses here, if any. Without one, debootstrap has its default."""
    listed = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    return listed.split()[:1]
