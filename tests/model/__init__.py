"""Mixes every public operation, from a seed, and compares each result with a plain model.

    rows.py                the data of an item, which all follows from a few numbers
    plain.py               the model: a table as a dict, with its episodes and probabilities
    arrivals.py            the model of a learner with fresh_first
    services.py            what is tested: a Local, or a service of several shards
    world.py               one run: a service, its clients, and the model of each table
    ways.py                picks windows, filters, fields and sizes
    draws.py               checks a batch against the model
    operations.py          one function for each way in which a user can change items
    reading_operations.py  and can read or draw them
    table_operations.py    and can change whole tables

A new feature joins with a function marked `@operation`, and its rule in plain.py.

    MODEL_SEEDS=500 pytest tests/model             more seeds; or some, as in MODEL_SEEDS=37:38
    MODEL_SEEDS=20 pytest -m slow tests/model      on real shards, with real kills
    MODEL_UNSEEDED=1 pytest tests/model            services get no seed, so no run repeats exactly
    MODEL_MISTAKES=9 pytest -m slow tests/model    plants every mistake, and not only three
    MODEL_WITHOUT=kill,reshard pytest tests/model  leaves out operations, to narrow a failure down
"""
