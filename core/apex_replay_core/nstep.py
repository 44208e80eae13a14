"""The n-step return. An Actor computes it as it seals steps, and a shard as it cuts an NStep."""

import numpy as np

from apex_replay_core.arrays import Array, Bools, Floats, Ints


def n_step_returns(
    rewards: Array, gammas: Floats, firsts: Ints, lengths: Ints, terminated: Bools
) -> tuple[Floats, Floats]:
    """The reward and the discount of each window of steps.

    For the window of k steps that starts at step t:

        reward   = r[t] + g[t] r[t+1] + g[t] g[t+1] r[t+2] + ...    (k terms)
        discount = g[t] g[t+1] ... g[t+k-1]

    A window never crosses the end of an episode, so k is below n there. If the episode terminated,
    no value follows, and the discount is 0. If it was truncated, or has not gone on yet, the
    discount stays that of the k steps.

    The terms are added in that order, in float64. The C kernels do the same, through
    codec/kernels/nstep.h, so all callers get the same bits.

    Args:
        rewards: (steps, ...) r. An array reward is summed element by element.
        gammas: (steps,) g, which is gamma times the step's own discount.
        firsts: (windows,) t.
        lengths: (windows,) k, at least 1.
        terminated: (windows,) whether the window's last step terminated its episode.
    """
    total = rewards.take(firsts, axis=0).astype(np.float64, copy=False)
    discount = gammas.take(firsts)
    # Transposed, the windows are on the last axis, where `discount` and `is_inside` broadcast.
    by_window = total.T
    # A stored reward may be infinite or NaN. It spoils its own windows, and clients refuse those.
    with np.errstate(over="ignore", invalid="ignore"):
        for offset in range(1, int(lengths.max(initial=0))):
            is_inside = lengths > offset
            steps = firsts + offset
            term = discount * rewards.take(steps, axis=0, mode="clip").T
            np.add(by_window, term, out=by_window, where=is_inside)
            np.multiply(discount, gammas.take(steps, mode="clip"), out=discount, where=is_inside)
    discount[terminated] = 0
    return total, discount
