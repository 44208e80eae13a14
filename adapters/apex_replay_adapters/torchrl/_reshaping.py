"""Fits a sample's index, weights and flags to the shape that a transform gave it.

TorchRL's TensorDict buffers raise for such a transform, and its plain one sets none of these.
"""

from typing import Any

import torch

import apex_replay as ar


def info_for(data: Any, info: dict[Any, Any], length: int) -> dict[Any, Any]:
    """`length` is the number of steps in one draw."""
    index, entries = info["index"], data.numel()
    draws = index.numel() // length
    if entries % draws:
        raise ar.InvalidInput(
            f"a transform made {entries} entries of {draws} draws, but must make equally many of "
            "each, so that the buffer can tell their indices and weights"
        )
    _check_order(data.get("index", None), index.reshape(draws, length), data.shape)
    if entries == index.numel():
        return {
            key: each.reshape(data.shape + each.shape[index.ndim :]) for key, each in info.items()
        }
    # A slice was reduced, as to its last step in the CatFrames recipe. The flags of its ends no
    # longer apply. Its priority is that of its first step, so that is the one to update.
    firsts = {key: info[key].reshape(draws, length)[:, 0] for key in ("index", "priority_weight")}
    return {
        key: each.repeat_interleave(entries // draws).view(data.shape)
        for key, each in firsts.items()
    }


def _check_order(carried: Any, drawn: Any, shape: Any) -> None:
    """The keys that went through the transform show where it put each step, if it kept them."""
    if carried is None or carried.is_meta or (carried.dtype, carried.shape) != (torch.int64, shape):
        return
    carried = carried.reshape(len(drawn), -1).to(drawn.device)
    if carried.shape == drawn.shape:
        is_in_order = torch.equal(carried, drawn)
    else:
        is_in_order = (carried.unsqueeze(2) == drawn.unsqueeze(1)).any(2).all()
    if not is_in_order:
        raise ar.InvalidInput(
            "a transform reshaped the sample and reordered its steps, so the buffer cannot tell "
            "their indices and weights; reorder the sample after sample() returns"
        )
