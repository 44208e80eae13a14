"""What our cases share that run on either a Local, with the option `local`, or a service."""

from importlib.metadata import version

import apex_replay as ar
from apex_replay_cli.own_service import own_service
from apex_replay_server import Local

from ..case import Case


class Opened(Case):
    def open_table(self, **options: object) -> None:
        options = {"capacity": self.job.items, **options}
        if self.job.options.get("local"):
            self.replay = self.enter_context(Local(**options))
        else:
            self.replay = self.enter_context(own_service(**options)).address
        self.client = self.enter_context(ar.Client(self.replay))
        self._empty_bytes = self.client.info().shards[0].resident_bytes

    def note_full(self) -> None:
        self.client.trim()
        full = self.client.info().shards[0]
        self.note_fill(full.size, full.resident_bytes - self._empty_bytes)
        self.facts["versions"] = {"apex-replay": version("apex-replay")}
        self.facts["checks_itself"] = True
