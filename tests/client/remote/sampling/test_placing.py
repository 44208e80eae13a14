"""Which of the shards' offers a merge keeps."""

from types import SimpleNamespace

import numpy as np
import pytest

from apex_replay._sampling import placing
from apex_replay._sampling.planning import Merge
from apex_replay_proto.v1 import replay_pb2 as pb


@pytest.mark.parametrize(
    ("born_us", "wanted"),
    [
        pytest.param([[60, 40, 10], [50, 30, 20]], [0, 3, 1], id="newest first"),
        pytest.param([[10, 60, 40], [50, 30, 20]], [0, 3, 1], id="a clock was set back"),
        pytest.param([[10, 20, 60], [30, 40, 50]], [0, 3, 4], id="both were"),
    ],
)
def test_a_merge_keeps_the_first_of_each_shards_equal_items(born_us, wanted):
    """Under max_uses a shard takes back its last rows, so a kept one there would come twice."""
    counts = np.array([[2, 1]])
    plan = SimpleNamespace(
        counts=counts,
        fresh=None,
        fresh_in=lambda: np.zeros_like(counts),
        merges=[Merge(slice(0, 2), np.array([3]))],
    )
    offers = [
        pb.Offer(counts=[3], turns=np.full(3, -1.0).tobytes(), born_us=np.array(own).tobytes())
        for own in born_us
    ]
    heads = [pb.SampleResponse(offer=offer) for offer in offers]
    placement = placing.place(plan, heads, [], np.random.default_rng(0))
    assert placement.in_rows(np.arange(6)).tolist() == wanted
    assert placement.taken.tolist() == [np.bincount(np.array(wanted) // 3).tolist()]
