"""Clients of four tables over 3 shards, under faults of every kind: run.py FAULTS [SEED].

Every process has a network namespace of its own, and every shard a file system. At the end, what
the shards hold is compared with what was acknowledged. It prints the result as JSON, and exits with
1 if anything was wrong. It needs Linux, iproute2 and unshare.
"""

import collections
import contextlib
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import apex_replay as ar
import roles
from apex_replay_server import Local
from disks import Disk
from network import Host, isolate

COMMAND = [sys.executable, "-m", "apex_replay_cli"]
KINDS = ("kill", "suspension", "partition", "stalled disk", "full disk")
WRONGS = ("lost", "duplicated", "corrupt", "back_from_deletion", "across_episodes", "overused")
CONFIG = f"""capacity = "100M"
[tables.replay]
[tables.limited]
max_uses = {roles.MAX_USES}
[tables.steps]
writable = ["extras"]
[tables.cold]
max_bytes = "600k"
max_disk_bytes = "100G"
"""
# Faults of these lengths end before clients notice, about then, and well after.
LENGTHS_S = (0.2, 0.5, 1.5, 3.1, 6.0)


def wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


class Member:
    """A process on its host."""

    def __init__(self, host, command, disk=None):
        self.host, self._command, self._disk = host, command, disk
        self.start()

    def start(self):
        # A group that loses its shell while a member is suspended gets SIGHUP, so each has its own.
        self.process = self.host.start(
            self._command(), stdout=subprocess.PIPE, stderr=LOG, start_new_session=True
        )

    def send(self, number):
        assert self.process.poll() is None, f"{self.host.name} ended: {self.process.returncode}"
        own = psutil.Process(self.process.pid)
        for process in [own, *own.children()]:
            process.send_signal(number)

    def suffer(self, kind):
        if kind in ("kill", "suspension"):
            self.send(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        else:
            self._switch(kind)(True)

    def recover(self, kind):
        if kind == "suspension":
            self.send(signal.SIGCONT)
        elif kind == "kill":
            self.process.communicate()
            self.start()
            self.wait_until_started()
        else:
            self._switch(kind)(False)

    def _switch(self, kind):
        if kind == "partition":
            return self.host.set_cut_off
        return self._disk.set_full if kind == "full disk" else self._disk.set_stalled

    def wait_until_started(self):
        if "shard" in self.host.name:
            assert self.process.stdout.readline().startswith(b"listening on"), self.host.name


class Run:
    def __init__(self, folder, stack):
        (folder / "replay.toml").write_text(CONFIG)
        self.folder, numbers = folder, itertools.count()
        self.ledger = np.memmap(folder / "ledger", roles.LEDGER, "w+", shape=())[()]
        hosts = [Host(f"shard{index}", index) for index in range(3)]
        self.peers = ",".join(f"{host.address}:50051" for host in hosts)

        def shard(index):
            disk = stack.enter_context(contextlib.closing(Disk(folder / f"data{index}")))
            options = [
                "--host",
                hosts[index].address,
                "--config",
                folder / "replay.toml",
                "--peers",
                self.peers,
            ]
            options += ["--shard-index", index, "--data-dir", disk.path, "--no-auth"]
            return Member(hosts[index], lambda: [*COMMAND, "serve", *options], disk)

        def client(number, role):
            command = [sys.executable, roles.__file__, role, self.peers, folder / "ledger"]
            return Member(Host(f"{role}{number}", 3 + number), lambda: [*command, next(numbers)])

        self.shards = [shard(index) for index in range(3)]
        for member in self.shards:
            member.wait_until_started()
        names = ["witness", "act", "act", "learn", "delete", "use", "back_up"]
        self.witness, *self.clients = map(client, itertools.count(), names)
        wait_for(self.ledger["seen_at"].all, "the first items")
        wait_for(lambda: self.ledger["snapshots"], "the first snapshot")
        self.faults, self.noticed_s, self.back_s = collections.Counter(), [], []

    def fault(self, rng, turn):
        """Strikes a shard, and at times all of them, or a client as well."""
        kind, length_s = (
            KINDS[turn % 5],
            LENGTHS_S[-1] if turn in (1, 2, 3) else rng.choice(LENGTHS_S),
        )
        indices = range(3) if turn % 7 == 6 else [rng.randrange(3)]
        struck = [(self.shards[index], kind) for index in indices]
        if turn % 2:
            struck.insert(0, (rng.choice(self.clients), rng.choice(KINDS[:3])))
        time.sleep(rng.uniform(0.2, 0.8))
        began_at = time.monotonic()
        for member, what in struck:
            member.suffer(what)
            self.faults[what] += 1
        time.sleep(min(length_s, 0.5) if kind == "kill" else length_s)
        if kind.endswith("disk") and rng.random() < 0.3:  # the worst moment for a kill
            struck.append((self.shards[indices[0]], "kill"))
            struck[-1][0].suffer("kill")
            self.faults["kill"] += 1
        if kind in ("suspension", "partition") and length_s == LENGTHS_S[-1]:
            wait_for(lambda: self.ledger["down_at"][indices].min() > began_at, "its notice")
            self.noticed_s.append(self.ledger["down_at"][indices].max() - began_at)
        for member, what in struck:
            member.recover(what)
        back_at = time.monotonic()
        wait_for(lambda: self.ledger["seen_at"][indices].min() > back_at, f"the end of a {kind}")
        self.back_s.append(time.monotonic() - back_at)

    def command(self, *arguments):
        return subprocess.check_output([*COMMAND, *arguments], stderr=LOG)

    def exported(self, address, table):
        with ar.Client(address, table=table) as client:
            client.export_to(path := self.folder / "export.npz", force=True)
        with np.load(path) as file:
            return dict(file)

    def corrupt_in_snapshot(self):
        options = {"restore": self.folder / "snapshot", "data_dir": self.folder / "restored"}
        with Local(**options) as replay:
            return sum(
                roles.corrupt(name, self.exported(replay, name)) for name in roles.TABLES[:3]
            )

    def reckon(self):
        acknowledged = self.ledger["acknowledged"]
        before = acknowledged.copy()
        wait_for(
            lambda: (acknowledged > before).all(axis=1).sum() >= 2, "both actors to be at work"
        )
        snapshots = int(self.ledger["snapshots"])
        wait_for(lambda: self.ledger["snapshots"] > snapshots, "a snapshot after the faults")
        for member in [self.witness, *self.clients]:
            member.suffer("kill")
            member.process.communicate()
        ledger, found = self.ledger, collections.Counter()
        doomed = ledger["doomed"][: ledger["doomed_count"]]
        deleted = np.unique(doomed[ledger["is_deleted"][: len(doomed)]])
        for table, counts in zip(roles.TABLES, acknowledged.T, strict=True):
            if table == "limited":  # a kill may use up items that nobody was handed
                continue
            ids = (data := self.exported(self.peers, table))["action"]
            wanted = np.concatenate(
                [n * roles.STEPS_AN_ACTOR + np.arange(k) for n, k in enumerate(counts)]
            )
            if table == "steps":
                wanted = np.setdiff1d(wanted, doomed)
                found["back_from_deletion"] += np.isin(ids, deleted).sum()
            found["stored"] += len(ids)
            found["rewritten"] += np.count_nonzero(data.get("extras/stamp", 0) % roles.MOST_WRITES)
            found["lost"] += len(np.setdiff1d(wanted, ids))
            found["duplicated"] += len(ids) - len(np.unique(ids))
            found["corrupt"] += roles.corrupt(table, data)
        for name in ("corrupt", "back_from_deletion", "across_episodes"):
            found[name] += ledger[name].sum()
        used = np.concatenate([np.fromfile(path, np.int64) for path in self.folder.glob("used*")])
        found["overused"] = (np.unique(used, return_counts=True)[1] > roles.MAX_USES).sum()
        found["corrupt"] += self.corrupt_in_snapshot()
        status = self.command("status", self.peers, "--json", "--table", "cold")
        return {
            "faults": dict(self.faults),
            "acknowledged": int(acknowledged.sum()),
            "deleted": len(deleted),
            "used": len(used),
            "snapshots": int(ledger["snapshots"]),
            "cold_bytes": json.loads(status)["cold_bytes"],
            "sampled_and_checked": int(ledger["checked"].sum()),
            **{name: int(count) for name, count in found.items()},
            "longest_to_notice_s": round(max(self.noticed_s, default=0), 2),
            "median_back_at_work_s": round(np.median(self.back_s), 2),
            "longest_back_at_work_s": round(max(self.back_s), 2),
        }


if __name__ == "__main__":
    isolate()
    faults, rng = int(sys.argv[1]), random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)
    with (
        tempfile.TemporaryDirectory() as name,
        open(Path(name, "log"), "a+") as LOG,
        contextlib.ExitStack() as stack,
    ):
        try:
            run, turns = Run(Path(name), stack), itertools.count()
            while run.faults.total() < faults:
                run.fault(rng, next(turns))
                print(f"\r{run.faults.total()} of {faults} faults", end="", file=sys.stderr)
            result = run.reckon()
            assert "Traceback" not in Path(LOG.name).read_text()
        except BaseException:
            print(Path(LOG.name).read_text()[-5000:], file=sys.stderr)
            raise
    print("\n" + json.dumps(result, indent=2))
    sys.exit(any(result[name] for name in WRONGS))
