"""The service on this machine: starts its shards, restarts one that dies, and stops them."""

import contextlib
import dataclasses
import functools
import logging
import os
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, Unpack

from apex_replay_core import exit_order, names
from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_core.net.address import Address
from apex_replay_server.config import access, changing, variables
from apex_replay_server.config.handshake import UNSAVED, Order
from apex_replay_server.config.keywords import ServeKeywords, TableKeywords
from apex_replay_server.config.options import Options, load
from apex_replay_server.config.planning import prepare_data_dir, shard_plans, table_plans
from apex_replay_server.supervisor import orders, ports
from apex_replay_server.supervisor.announcing import Announcer
from apex_replay_server.supervisor.process import PortTaken, ShardProcess
from apex_replay_server.supervisor.reloading import Reloader
from apex_replay_server.table import kernels

if TYPE_CHECKING:
    from apex_replay_server.dashboard.site import Site

log = logging.getLogger("apex_replay_server")

_CHECK_INTERVAL_S = 0.2
# Between starts that fail.
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
# Another program may take a free port between our finding it and the shard's binding it.
_FREE_PORT_TRIES = 3
_MAX_PROBLEM_LENGTH = 2000
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Server:
    """A replay service, with each shard in a process of its own. It serves once this returns.

    It takes the options of `apex-replay serve` as keywords, and reads the same environment
    variables and `config` file. No shard outlives the process that made the Server.

        with Server(port=0, shards=2, capacity="2M") as server:
            client = apex_replay.Client(server.address)

    Raises InvalidInput for a wrong option, a damaged data directory, a `rendezvous` that is in
    use, or a `host` beyond loopback with no token, client certificates or `no_auth`. Raises
    Unavailable if a shard cannot start.
    """

    # It owns the shards' processes and the status page. One monitor thread for each shard restarts
    # it if it dies. A monitor replaces its process, and `close` begins the stop, under
    # `_restarting`. Changes of the options take turns under `_configuring`.

    def __init__(self, **serve_options: Unpack[ServeKeywords]) -> None:
        self._open(load(serve_options, os.environ))

    @classmethod
    def _of(cls, options: Options) -> Self:
        """For a caller that has read the options itself."""
        server = cls.__new__(cls)
        server._open(options)
        return server

    def _open(self, options: Options) -> None:
        variables.warn_of_strays(os.environ)
        self._secrets = access.secrets_of(options)
        access.check_closed(options)
        self._shards: list[ShardProcess] = []
        self._stopping = threading.Event()
        self._restarting = threading.Lock()
        self._options = options
        self._configuring = threading.Lock()
        self._reloader: Reloader | None = None
        self._owner = os.getpid()
        self._http_url: str | None = None
        self._is_data_dir_ready = False
        self._announcer: Announcer | None = None
        service = options.service
        self._host = service.host
        if service.rendezvous and "host" not in service.model_fields_set:
            self._host = ports.machine_address()
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as http:
            if service.rendezvous:  # before a long restore, or a change of the data directory
                self._announcer = Announcer(service.rendezvous, service, self._host)
                on_failure.callback(self._announcer.close)
            on_failure.callback(self._stop_shards)
            bound = None
            if service.http_port is not None:  # first, so that a port in use fails at once
                bound = http.enter_context(ports.listen_for_http(self._host, service.http_port))
            self._listening = self._start_with_retries(options)
            if self._announcer:
                self._announcer.announce(self._listening.port, self._secrets.token)
            if bound:
                self._site = self._start_site(bound, options)
                http.callback(self._site.close)
            self._http = http.pop_all()
            on_failure.pop_all()
        self._monitors = [
            threading.Thread(target=self._monitor, args=[i], name="apex-replay shard", daemon=True)
            for i in range(len(self._shards))
        ]
        for monitor in self._monitors:
            monitor.start()
        if service.reload and (path := options.source.file_path):
            text = options.source.file_text or ""
            self._reloader = Reloader(path, text, self._reload, self._report_reload)
        own_ports = range(self._listening[1], self._listening[1] + len(self._shards))
        self._exit_order = exit_order.OwnService(self.close, own_ports)
        for name, table in options.tables.items():
            log.info("table %r: %s", name, table.summary())
        if kernels.IN_USE == "c":
            log.info("using the C kernels")
        else:
            log.warning("using the NumPy kernels, which are slower; a C compiler builds fast ones")

    @property
    def address(self) -> str:
        """What a client on this machine dials. With a rendezvous, that is "file:DIR"."""
        if self._announcer:
            return str(self._announcer.rendezvous)
        host, port = self._listening
        return str(Address(_LOOPBACK_FOR.get(host, host), port))

    @property
    def http_url(self) -> str | None:
        """Where a browser on this machine finds the status page, if there is an http_port."""
        return self._http_url

    def configure(self, table: str = names.DEFAULT_TABLE, **options: Unpack[TableKeywords]) -> None:
        """Changes a table's options, or adds the table, while clients go on.

        Options that are not named stay as they are, and None stands for an option's default. The
        oldest items go if the new limits leave no room for them. A data_dir stores the options.

        Raises InvalidInput for what is wrong or cannot change live, and Unavailable if a shard does
        not answer. The options have not changed then.
        """
        self._change(lambda old: changing.with_keywords(old, table, options), allow_drop=True)

    def close(self) -> None:
        """Stops the shards. Their items are gone, unless there is a data_dir.

        With one, this process's open clients first store what they hold, and their episodes end.
        It raises if they cannot or if the last save fails, and is closed even so.
        """
        if os.getpid() != self._owner:
            return  # in a forked child, the shards are still the parent's
        self._exit_order.stop(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reload(self, text: str) -> None:
        self._change(lambda old: changing.with_file(old, text), self._options.service.allow_drop)

    def _report_reload(self, problem: str) -> None:
        with self._configuring:
            for shard in list(self._shards):
                with contextlib.suppress(Unavailable):
                    shard.check_free()
                    shard.give(Order("note", problem=problem[:_MAX_PROBLEM_LENGTH]))
                    shard.wait_for_answers()

    def _change(self, next_options: Callable[[Options], Options], allow_drop: bool) -> None:
        if os.getpid() != self._owner or self._stopping.is_set():
            raise InvalidInput("this Server is closed, or belongs to the process that made it")
        with self._configuring:
            old = self._options
            new = next_options(self._options)
            shards = list(self._shards)
            tables = table_plans(new, shards[0].plan.budget_bytes)
            with orders.prepared(shards, tables, allow_drop), self._restarting:
                if shards != self._shards or self._stopping.is_set():
                    raise Unavailable("a shard has stopped meanwhile; try again")
                self._options = new
                orders.apply(shards, tables)
            orders.wait_until_applied(shards)
        for name, table in new.tables.items():
            if table != old.tables.get(name):
                log.info("table %r: %s", name, table.summary())

    def _start_with_retries(self, options: Options) -> Address:
        if not options.service.port:
            for _ in range(_FREE_PORT_TRIES - 1):
                try:
                    return self._start(options)
                except PortTaken:
                    self._stop_shards()
        return self._start(options)

    def _start_site(self, bound: list[socket.socket], options: Options) -> "Site":
        from apex_replay_server.dashboard.site import Site  # only this needs gRPC in the parent

        host, port = self._listening
        host = _LOOPBACK_FOR.get(host, host)

        def route(offset: int) -> str:
            return self._shards[offset].plain_address or str(Address(host, port + offset))

        local = [
            (Address(self._listening.host, port + offset), functools.partial(route, offset))
            for offset in range(len(self._shards))
        ]
        site = Site(bound, options, self._secrets, local)
        scheme = "https" if options.service.tls_cert else "http"
        self._http_url = f"{scheme}://{Address(host, bound[0].getsockname()[1])}"
        log.info("the status page is at %s, and the metrics at /metrics", self._http_url)
        return site

    def _start(self, options: Options) -> Address:
        service = options.service
        port = service.port or ports.find_free(self._host, service.shards)
        ports.check_free(self._host, port, service.shards)
        if not self._is_data_dir_ready:  # a second try must not restore again
            prepare_data_dir(options)
            self._is_data_dir_ready = True
        announcement_id = self._announcer.announcement.id if self._announcer else ""
        for plan in shard_plans(options, port, self._secrets, self._host, announcement_id):
            self._shards.append(ShardProcess(plan))
        if self._shards[0].plan.waits_for_consent:
            orders.consent_to_start(self._shards)
        for shard in self._shards:
            shard.wait_until_ready()
            log.info("shard on %s is process %d", shard.plan.address, shard.pid)
        return Address(self._host, port)

    def _monitor(self, index: int) -> None:
        pause_s = _CHECK_INTERVAL_S
        while not self._stopping.wait(pause_s):
            shard = self._shards[index]
            if (status := shard.exit_status()) is None:
                continue
            try:
                with self._restarting:
                    if self._stopping.is_set():
                        return
                    address = shard.plan.address
                    log.error(
                        "shard on %s ended with status %d; restarting it%s",
                        *(address, status, "" if shard.plan.data_dir else ", empty"),
                        extra=shard.log_fields,
                    )
                    shard.stop()
                    plan = dataclasses.replace(
                        shard.plan, salvage=False, restarts=shard.plan.restarts + 1
                    )
                    self._shards[index] = shard = ShardProcess(plan)
                shard.wait_until_ready()
                log.info("shard on %s is process %d", address, shard.pid)
                pause_s = _CHECK_INTERVAL_S
            except (ReplayError, OSError) as error:
                if not self._stopping.is_set():
                    log.error("%s", error)
                pause_s = min(max(2 * pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)

    def _stop(self) -> None:
        self._http.close()
        if self._reloader:
            self._reloader.ask_to_stop()
        with self._restarting:
            self._stopping.set()
            for shard in self._shards:
                shard.ask_to_stop()
        for monitor in self._monitors:
            monitor.join()
        shards = list(self._shards)
        self._stop_shards()
        if self._announcer:  # only now, since a successor would find the data directory in use
            self._announcer.close()
        if self._reloader:
            self._reloader.join()
        if any(shard.exit_status() == UNSAVED for shard in shards):
            raise Unavailable(
                "the last save failed, so the data directory may have older priorities and params"
            )

    def _stop_shards(self) -> None:
        for shard in self._shards:
            shard.ask_to_stop()
        while self._shards:
            self._shards.pop().stop()
