"""Hosts in network namespaces of their own, joined by a router that can silently cut one off."""

import os
import subprocess
import sys

_INSIDE = "FAULT_RUN_IS_ISOLATED"
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child"]


def isolate():
    """Starts this script again as the router, where it can reach and outlive nothing."""
    if not os.environ.get(_INSIDE):
        command = [*UNSHARE, "--mount-proc", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    with open("/proc/sys/net/ipv4/ip_forward", "w") as setting:
        setting.write("1")
    ip("link set lo up")


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


class Host:
    def __init__(self, name, number):
        self.name, self.address = name, f"10.77.{number}.2"
        router = f"10.77.{number}.1"
        ip(
            f"netns add {name}",
            f"link add {name} type veth peer name eth0 netns {name}",
            f"address add {router}/24 dev {name}",
            f"link set {name} up",
            f"-n {name} address add {self.address}/24 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
            f"-n {name} route add default via {router}",
        )

    def start(self, command, **options):
        return subprocess.Popen(["ip", "netns", "exec", self.name, *map(str, command)], **options)

    def set_cut_off(self, is_cut_off):
        verb = "add" if is_cut_off else "del"
        ip(*(f"rule {verb} {side} {self.address} blackhole" for side in ("from", "to")))
