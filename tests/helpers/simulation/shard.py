"""A shard as replay.proto describes it. An item is a number, and a block is a list of them."""

from apex_replay_core import keys
from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.shard.schema_claim import SchemaClaim
from apex_replay_server.shard.writer_fairness import WriterFairness
from apex_replay_server.storage.writers import Writers


class Shard:
    def __init__(self, world, index, count, settings, schemas):
        self.index, self.is_up, self.is_disk_full, self.slowness = index, True, False, 1
        self.is_dead = self.is_disk_stalled = False
        self._world, self._count, self._settings, self._schemas = world, count, settings, schemas
        self._next_key = keys.make(1 << 52, index)
        self.keys = {}  # every item that was ever stored here, by its key
        self.restart(has_data_dir=False)

    def restart(self, has_data_dir):
        self.is_up, self.instance_id = True, self._world.rng.getrandbits(63)
        self._claim, self._fairness = SchemaClaim(self.instance_id + 1), WriterFairness()
        self._being_written = None  # a request, with its items
        if not has_data_dir:
            self.stored, self._writers = [], Writers()  # which a clear leaves alone
            self.clear()

    def clear(self):
        self.schema_id, self._live, self.inserted, self.sampled = 0, [], 0, 0
        self._lead_offset, self._min_size_share = 0, None
        self._claim.cancel()

    def end_stall(self):
        if self._being_written and self.is_up:
            self._store(*self._being_written)
            self._being_written = None
        self.is_disk_stalled = False

    def latency_s(self):
        return self._world.rng.uniform(0.001, 0.01) * self.slowness

    def stats(self):
        return pb.Stats(
            instance_id=self.instance_id,
            size=len(self._live),
            mass=len(self._live) * 4**self.index,
            inserted=self.inserted,
            sampled=self.sampled,
            lead_offset=self._lead_offset,
            min_size_share=self._min_size_share,
            schema_id=self.schema_id,
            disk_problem="does not respond" if self.is_disk_stalled else "",
        )

    def answer(self, request, blocks):
        match request:
            case pb.InsertRequest():
                return pb.InsertResponse(**self._insert(request, blocks), stats=self.stats())
            case pb.SampleRequest():
                return self._sample(request)
            case pb.DescribeRequest():
                schema = self._schemas[self.schema_id].proto if self.schema_id else None
                claim = self._claim.claim(request.claim_for, self.schema_id)
                return pb.DescribeResponse(schema=schema, claim=claim, stats=self.stats())
            case pb.RegisterRequest():
                return self._register(request)
            case pb.ClearRequest() if self.is_disk_stalled:
                raise Unavailable("stalled")
            case pb.ClearRequest():
                self.clear()
                return pb.ClearResponse(stats=self.stats())

    def _register(self, request):
        if self._claim.is_lost(request.claim):
            return pb.RegisterResponse(is_claim_lost=True)
        schema_id = next(i for i, schema in self._schemas.items() if schema.proto == request.schema)
        if self.schema_id not in (0, schema_id):
            raise InvalidInput("another schema")
        self.schema_id = schema_id
        return pb.RegisterResponse(schema_id=schema_id)

    def _insert(self, request, blocks):
        items = [item for block in blocks for item in block.records]
        self._fairness.got_on(request.sender.id)
        if self._world.rng.random() < self._world.loss / 2:
            return {"busy": True}
        try:
            first_key = self._writers.stored_as(request.writer_id, request.sequence)
        except InvalidInput as error:
            return {"refusal": str(error)}
        capacity = self._settings.capacity if self._settings.sampler == "fifo" else float("inf")
        if first_key is None:
            if len(self._live) >= capacity:
                return {"full": True}
            if request.schema_id != self.schema_id:
                return {"unregistered": True}
            if self.is_disk_stalled:
                self._being_written = self._being_written or (request, items)
                return (
                    {"busy": True}
                    if self._being_written[0] == request
                    else {"unwritten": "stalled"}
                )
            if self.is_disk_full:
                return {"unwritten": "cannot write to the data directory: the disk is full"}
            first_key = self._store(request, items)
        if len(self._live) > capacity and items[-1] in self._live[capacity:]:
            return {"full": True}
        return {"first_key": first_key}

    def _store(self, request, items):
        first_key = self._next_key
        self._writers.note(request.writer_id, request.sequence, first_key)
        for item in items:
            self.keys[self._next_key] = item
            self._next_key += keys.STEP
        self._live += items
        self.stored += items
        self.inserted += len(items)
        return first_key

    def _sample(self, request):
        settings, count = self._settings, sum(request.counts)
        is_queue = settings.sampler == "fifo"
        needed = max(settings.min_size * (self._count == 1), count * is_queue, 1)
        is_drawn = not count or len(self._live) >= needed
        if is_drawn and request.counts:
            self.sampled += count
            del self._live[: count * is_queue]
            if settings.samples_per_insert:
                self._charge(request, count)
        response = pb.SampleResponse(
            drawn=is_drawn, stats=self.stats(), keys=bytes(count * is_drawn)
        )
        if writer := request.sender.id:
            waited_s, now = request.writer_waited_s, self._world.now
            response.writer_yields = self._fairness.must_yield(writer, waited_s, now)
        return response

    def _charge(self, request, count):
        total, ratio = self._settings.min_size, self._settings.samples_per_insert
        self._lead_offset += count - request.charged if request.HasField("charged") else 0
        if self._min_size_share is None:
            self._min_size_share = total // self._count + (self.index < total % self._count)
            if request.HasField("warm_up"):
                self._lead_offset += ratio * (self._min_size_share - request.warm_up)
