"""The service on a Ray cluster. Ray places and restarts the shards; items still go over gRPC.

Clients know a shard by its address, so it must come back where it was. A placement group only
chooses the nodes. Each shard is then tied to its node's address, which outlasts the node.

Ray gives a dead actor's resources to a queued task at once, and the actor then waits for them,
perhaps for ever. So a shard's actor asks for nothing but its node, and a second, idle actor holds
the shard's resources. A placement group could hold them too, but it would outlive a Ray worker that
made a RayServer and was killed.
"""

import contextlib
import logging
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

from apex_replay_core import exit_order
from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_core.net.address import Address
from apex_replay_server._server import Server
from apex_replay_server.config import access, scatter
from apex_replay_server.config.keywords import ServeKeywords
from apex_replay_server.config.options import Options, OptionSources, gather, resolve
from apex_replay_server.config.settings import ServiceSettings
from apex_replay_server.storage import directory
from apex_replay_server.storage.folder import Folder
from apex_replay_server.supervisor import ports

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        "apex_replay_server.ray needs Ray: install apex-replay with its `ray` extra", name="ray"
    ) from None

__all__ = ["RayServer"]

_log = logging.getLogger("apex_replay_server")

_RESTART_PAUSE_S = 1.0
# Every node has 1 of the resource "node:ADDRESS", and a little of it ties an actor to the node.
_TIE = 0.001
# Of the memory that is reserved for a shard, what its two Ray actors take.
_ACTORS_BYTES = 200_000_000
# Below this, the actors and the shard's process would leave next to nothing for the tables.
_LEAST_MEMORY_BYTES = 500_000_000


class RayServer:
    """A replay service with its shards spread over a Ray cluster. It serves once this returns.

    It takes the options of `apex-replay serve` as keywords. The environment and the `config` file
    are read here, and every other file on the shards' nodes. No shard outlives this process.

        token = os.environ.setdefault("APEX_REPLAY_TOKEN", secrets.token_hex())
        with RayServer(shards=4, capacity="8M") as server:
            actors = [act.remote(server.address, token) for _ in range(64)]

    A shard listens on its node's address, so it needs a token, client certificates or `no_auth`.

    `resources` is what Ray reserves for each shard, as in a bundle; the default is {"CPU": 1}.
    With "memory", in bytes, the default `max_bytes` keeps the shard within that.
    `timeout` is the seconds that starting, or stopping, may take; None waits for ever.

    Raises InvalidInput for a wrong option, and Unavailable if a shard cannot be placed or started.
    """

    # It owns the handles of its Ray actors. It starts no thread, and has no lock.

    def __init__(
        self,
        *,
        resources: Mapping[str, float] | None = None,
        timeout: float | None = 300.0,
        **serve_options: Unpack[ServeKeywords],
    ) -> None:
        options = resolve(gather(serve_options, os.environ))  # the data directory is on the nodes
        scatter.check(options)
        bundle = _bundle({"CPU": 1} if resources is None else resources)
        if timeout is not None and not _is_positive(timeout):
            raise InvalidInput(f"timeout is {timeout!r}, but must be seconds above 0, or None")
        self._timeout_s = timeout
        self._shards: list[Any] = []
        self._reservations: list[Any] = []
        memory_bytes = _shard_memory_bytes(bundle, options)
        self._owner = os.getpid()
        deadline = _Deadline(timeout, time.monotonic())
        try:
            with _reserving(bundle, options.service, deadline) as nodes:
                self._peers = scatter.peers(options, nodes)
                scatter.check_stored(options, nodes, self._peers)
                for index, peer in enumerate(self._peers):
                    source = scatter.source(options, self._peers, index)
                    access.check_closed(resolve(source))
                    self._reservations.append(_launch(_Reservation, peer, bundle))
                    self._shards.append(_launch(_Shard, peer, {}, source, memory_bytes))
            for index, shard in enumerate(self._shards):
                deadline.get(self._reservations[index].confirm.remote(), self._name(index))
                if problem := deadline.get(shard.problem.remote(), self._name(index)):
                    raise type(problem)(f"{self._name(index)}: {problem}")
        except BaseException:
            self._kill_shards()
            raise
        ports = [peer.port for peer in self._peers]
        self._exit_order = exit_order.OwnService(self.close, ports)

    @property
    def address(self) -> str:
        """What a client dials. It names every shard, so it works while any one is up."""
        return ",".join(map(str, self._peers))

    def close(self) -> None:
        """Stops the shards, and gives their resources back to Ray.

        Raises Unavailable if a shard's last save to the data_dir failed.
        """
        if os.getpid() != self._owner:
            return
        self._exit_order.stop(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> None:
        try:
            # After ray.shutdown() the shards are gone, and a call would start another cluster.
            if self._shards and ray.is_initialized():
                self._stop_shards()
        finally:
            self._kill_shards()

    def _stop_shards(self) -> None:
        stops = [shard.close.remote() for shard in self._shards]
        done, _ = ray.wait(stops, num_returns=len(stops), timeout=self._timeout_s)
        for index, stop in enumerate(stops):
            with contextlib.suppress(ray.exceptions.RayError):  # it was down already
                if stop in done and (problem := ray.get(stop)):
                    raise type(problem)(f"{self._name(index)}: {problem}")

    def _name(self, index: int) -> str:
        return f"shard {index} on {self._peers[index]}"

    def _kill_shards(self) -> None:
        actors = self._shards + self._reservations
        self._shards = []
        self._reservations = []
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor)


class _Deadline(NamedTuple):
    """Holds the time by which a start or a stop must end. It never changes."""

    timeout_s: float | None
    began: float

    def remaining_s(self) -> float | None:
        if self.timeout_s is None:
            return None
        return max(self.began + self.timeout_s - time.monotonic(), 0)

    def get(self, reference: Any, who: str) -> Any:
        try:
            return ray.get(reference, timeout=self.remaining_s())
        except ray.exceptions.GetTimeoutError:
            raise Unavailable(f"{who} did not start within {self.timeout_s:g} s") from None
        except ray.exceptions.RayError as error:
            raise Unavailable(
                f"{who} did not start; every node needs this version of apex-replay. {error}"
            ) from None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _bundle(resources: object) -> dict[str, float]:
    if isinstance(resources, Mapping) and resources and all(map(_is_positive, resources.values())):
        return dict(resources)
    raise InvalidInput(
        f"resources is {resources!r}, but must give amounts above 0, as in {{'CPU': 0.5}}"
    )


def _shard_memory_bytes(bundle: dict[str, float], options: Options) -> int | None:
    """What a shard's process may take of the memory that Ray reserves, which Ray never enforces."""
    if "memory" not in bundle:
        return None
    reserved = int(bundle["memory"])
    if reserved < _LEAST_MEMORY_BYTES:
        raise InvalidInput(
            f"resources: memory is {reserved:,}, but is in bytes and must be at least "
            f"{_LEAST_MEMORY_BYTES:,}; write 8 GB as 8e9"
        )
    given = sum(table.max_bytes or 0 for table in options.tables.values()) // options.service.shards
    if given > reserved:
        _log.warning(
            "max_bytes gives each shard %s B, more than the memory in resources, %s B. Ray may "
            "then overfill a node and kill the shard; reserve more, or lower max_bytes.",
            *(f"{given:,}", f"{reserved:,}"),
        )
    return reserved - _ACTORS_BYTES


@contextlib.contextmanager
def _reserving(
    bundle: dict[str, float], service: ServiceSettings, deadline: _Deadline
) -> Iterator[list[scatter.Node]]:
    """A node for each shard. Its resources are held until a _Reservation is queued for them."""
    count = service.shards
    group = ray.util.placement_group([bundle] * count, strategy="SPREAD")
    try:
        if not ray.wait([group.ready()], timeout=deadline.remaining_s())[0]:
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise Unavailable(
                f"Ray found no room for {count} shards of {bundle} each within "
                f"{deadline.timeout_s:g} s; the cluster has {free} free. Add nodes, or lower "
                "shards or resources."
            )
        survey = ray.remote(num_cpus=0)(_survey)
        places = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
        surveys = [
            survey.options(scheduling_strategy=place).remote(count, service.data_dir)
            for place in places
        ]
        yield [deadline.get(each, "a shard") for each in surveys]
    finally:
        ray.util.remove_placement_group(group)


def _survey(count: int, data_dir: Path | None) -> scatter.Node:
    host = ray.util.get_node_ip_address()
    stored_shards = []
    if data_dir:
        with contextlib.suppress(OSError):  # it is new, or the shard will say what is wrong with it
            stored_shards = directory.shards_in(Folder(data_dir))
    return scatter.Node(host, ports.find_free(host, count), stored_shards)


def _launch(kind: type, address: Address, bundle: dict[str, float], *arguments: Any) -> Any:
    """An actor on the node of `address`, which Ray restarts there."""
    custom = {**bundle, f"node:{address.host}": _TIE}
    actor = ray.remote(
        num_cpus=custom.pop("CPU", 0),
        num_gpus=custom.pop("GPU", 0),
        memory=custom.pop("memory", None),
        resources=custom,
        max_restarts=-1,
        # Under Ray Tune, an actor would otherwise have to fit in the trial's placement group.
        scheduling_strategy="DEFAULT",
    )
    return actor(kind).remote(*arguments)


class _Reservation:
    """The Ray actor that holds a shard's resources, also while the shard's actor is down."""

    def confirm(self) -> None:
        """Returns once Ray has granted them."""


class _Shard:
    """The Ray actor, which owns a Server. Ray calls it from one thread.

    The Server restarts the shard's process, and Ray restarts the actor.
    """

    def __init__(self, source: OptionSources, memory_bytes: int | None) -> None:
        self._problem: ReplayError | None = None
        # Ray's own property calls what Ray has deprecated, and would warn in the user's log.
        with warnings.catch_warnings(action="ignore"):
            is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        while True:
            try:
                options = scatter.own_options(source, is_restart)
                self._server = Server._of(options._replace(shard_memory_bytes=memory_bytes))
                return
            except ReplayError as error:
                if not is_restart:
                    self._problem = error
                    return
                # The last process may still hold the port or the data, and Ray never restarts an
                # actor whose constructor raised.
                _log.error("%s", error)
                time.sleep(_RESTART_PAUSE_S)

    def problem(self) -> ReplayError | None:
        return self._problem

    def close(self) -> ReplayError | None:
        try:
            self._server.close()
        except ReplayError as error:
            return error
        return None
