"""Mixes every public operation, from a seed, and compares each result with a plain model.

    rows.py              the data of an item, which all follows from one number
    plain.py             the model: a table as a dict, with its episodes and probabilities
    services.py          what is tested: a Local, or a service of several shards
    world.py             one run: a service, its clients, and the model of each table
    draws.py             checks a batch against the model
    operations.py        one function for each thing that a user can do to items
    table_operations.py  and to whole tables

A new feature joins with a function marked `@operation`, and its rule in plain.py.

    MODEL_SEEDS=500 pytest tests/model             more seeds; or some, as in MODEL_SEEDS=37:38
    MODEL_SEEDS=20 pytest -m slow tests/model      on real shards, with real kills
    MODEL_WITHOUT=kill,reshard pytest tests/model  leaves out operations, to narrow a failure down
"""
