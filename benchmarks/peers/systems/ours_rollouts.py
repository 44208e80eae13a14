"""apex-replay on ragged rollouts. A job's options go to the Learner."""

import apex_replay as ar
from apex_replay_cli.own_service import own_service

from .. import rollouts
from ..case import Case, require_updates, td_errors


class Learner(Case):
    def prepare(self) -> None:
        address = self.enter_context(own_service(capacity=self.job.items)).address
        client = self.enter_context(ar.Client(address))
        empty, real_bytes = client.info().shards[0], 0
        for start in range(0, self.job.items, 8):
            tokens, logprobs = map(
                ar.Ragged, zip(*map(rollouts.rollout, range(start, start + 8)), strict=True)
            )
            client.insert({"tokens": tokens, "logprobs": logprobs})
            real_bytes += tokens.values.nbytes + logprobs.values.nbytes
        full = client.info().shards[0]
        self.note_fill(full.size, full.resident_bytes - empty.resident_bytes)
        batch = client.sample(1024)
        sent_bytes = client._sampler.reader.sent_item_bytes * len(batch)
        self.facts["checks_itself"] = True
        self.facts["stored_over_real"] = full.size_bytes / real_bytes
        self.facts["sent_over_real"] = sent_bytes / (2 * batch.tokens.values.nbytes)
        self._errors = td_errors(rollouts.BATCH_SIZE)
        self._learner = self.enter_context(
            ar.Learner(address, batch_size=rollouts.BATCH_SIZE, **self.job.options)
        )

    def step(self) -> int:
        self._batch = self._learner.sample()
        self._learner.update(self._batch, next(self._errors))
        return 1

    def settle(self) -> None:
        self._learner.flush()

    def evidence(self, items: int) -> dict:
        require_updates(self._batch.priority)
        rollouts.check(list(zip(self._batch.tokens, self._batch.logprobs, strict=True)))
        return {}


CASES = {"rollouts": Learner}
