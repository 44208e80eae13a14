"""Feeds DataLoaders from Learners: loader_job.py ADDRESS QUEUE_ADDRESS. Run by test_frameworks.py.

The table holds the ids 0 to 63, with priority 1.
"""

import itertools
import sys

import apex_replay as ar

if __name__ == "__main__":
    learners = [ar.Learner(sys.argv[1], batch_size=16) for _ in range(3)]
    from torch.utils.data import DataLoader  # only now: the order must not matter

    # Forking comes first, while this process has not yet called the service.
    ways = [{"multiprocessing_context": way, "num_workers": 2} for way in ("fork", "spawn")]
    for learner, options in zip(learners, [*ways, {}], strict=True):
        with learner:
            batches = list(itertools.islice(DataLoader(learner, batch_size=None, **options), 40))
            assert len({tuple(batch.id) for batch in batches}) == 40
            assert {each for batch in batches for each in batch.id} == set(range(64))
            batch = batches[-1].to("cpu")
            assert batch.id.shape == batch.weight.shape == (16,)
            learner.update(batch, batch.weight * 1.25)
    with ar.Learner(sys.argv[2], batch_size=4) as learner:
        try:
            next(iter(DataLoader(learner, batch_size=None, **ways[1])))
        except ar.InvalidInput as error:
            assert "num_workers=0" in str(error)  # noqa: PT017
        assert next(iter(DataLoader(learner, batch_size=None))).id.tolist() == [0, 1, 2, 3]
    print("all checks passed")
