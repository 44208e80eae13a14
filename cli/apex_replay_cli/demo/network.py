"""A dueling Q-network, its gradient and its optimizer.

hidden  = relu(relu((obs * OBS_SCALE) @ w1 + b1) @ w2 + b2)
V, A    = hidden @ w3 + b3                      # column 0, and the others
Q(s, a) = V + A[a] - mean(A)
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apex_replay_cli.demo.settings import INITIAL_VALUE, OBS_SCALE

Array = NDArray[Any]
Params = dict[str, Array]


def initial_params(rng: np.random.Generator, hidden: int, actions: int) -> Params:
    params: Params = {}
    sizes = (len(OBS_SCALE), hidden, hidden, 1 + actions)
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes), 1):
        bound = inputs**-0.5
        params[f"w{layer}"] = rng.uniform(-bound, bound, (inputs, outputs)).astype(np.float32)
        params[f"b{layer}"] = rng.uniform(-bound, bound, outputs).astype(np.float32)
    params["b3"][0] = INITIAL_VALUE
    return params


def q_values(params: Params, obs: Array) -> Array:
    """(..., 4) -> (..., actions)."""
    return _forward(params, obs)[-1]


def double_q_targets(
    online: Params, target: Params, reward: Array, discount: Array, next_obs: Array
) -> Array:
    """reward + discount * Q_target(next_obs, argmax Q_online(next_obs))."""
    best = q_values(online, next_obs).argmax(axis=1)
    targets: Array = reward + discount * q_values(target, next_obs)[np.arange(len(best)), best]
    return targets


def td_errors_and_gradient(
    params: Params, obs: Array, action: Array, targets: Array, weight: Array
) -> tuple[Array, Params]:
    """td = targets - Q(obs, action), and the gradient of mean(weight * td**2 / 2)."""
    scaled, first, second, q = _forward(params, obs)
    rows = np.arange(len(obs))
    td_errors = targets - q[rows, action]

    d_q = np.zeros_like(q)
    d_q[rows, action] = -weight * td_errors / len(obs)
    d_value = d_q.sum(axis=1, keepdims=True)
    d_head = np.concatenate([d_value, d_q - d_value / q.shape[1]], axis=1)
    d_second = (d_head @ params["w3"].T) * (second > 0)
    d_first = (d_second @ params["w2"].T) * (first > 0)

    gradient: Params = {}
    layers = ((scaled, d_first), (first, d_second), (second, d_head))
    for layer, (inputs, d_outputs) in enumerate(layers, 1):
        gradient[f"w{layer}"] = inputs.T @ d_outputs
        gradient[f"b{layer}"] = d_outputs.sum(axis=0)
    return td_errors, gradient


def _forward(params: Params, obs: Array) -> tuple[Array, Array, Array, Array]:
    scaled = obs * OBS_SCALE
    first = np.maximum(scaled @ params["w1"] + params["b1"], 0)
    second = np.maximum(first @ params["w2"] + params["b2"], 0)
    head = second @ params["w3"] + params["b3"]
    value, advantage = head[..., :1], head[..., 1:]
    return scaled, first, second, value + advantage - advantage.mean(axis=-1, keepdims=True)


class Adam:
    """Owns the running moments, and changes `params` in place. One thread uses it."""

    _MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8

    def __init__(self, params: Params, learning_rate: float) -> None:
        self._params, self._learning_rate = params, learning_rate
        self._means = {name: np.zeros_like(array) for name, array in params.items()}
        self._squares = {name: np.zeros_like(array) for name, array in params.items()}
        self._steps = 0

    def step(self, gradient: Params) -> None:
        self._steps += 1
        # The averages start at 0, and this undoes the bias of that.
        unbias = (1 - self._SQUARE_DECAY**self._steps) ** 0.5 / (1 - self._MEAN_DECAY**self._steps)
        for name, slope in gradient.items():
            mean, square = self._means[name], self._squares[name]
            mean += (1 - self._MEAN_DECAY) * (slope - mean)
            square += (1 - self._SQUARE_DECAY) * (slope * slope - square)
            direction = mean / (np.sqrt(square) + self._EPSILON)
            self._params[name] -= self._learning_rate * unbias * direction
