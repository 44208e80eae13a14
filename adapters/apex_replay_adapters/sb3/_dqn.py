"""DQN with prioritized replay, for which SB3's samples have neither keys nor weights."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_adapters.sb3 import _model
from apex_replay_adapters.sb3._buffer import ReplayBuffer
from apex_replay_adapters.sb3._her import HerReplayBuffer


class PrioritizedDQN(sb3.DQN):
    """DQN with the proportional prioritized replay of Schaul et al. (2016).

    It takes DQN's arguments, and `replay_buffer_kwargs` may give an address.

    Args:
        alpha: a step is drawn in proportion to abs(TD error) ** alpha.
        beta: the exponent of the importance weights: a number, or as for `learning_rate`, a
            function of the fraction of training that remains.
    """

    replay_buffer: Any
    replay_buffer_class: Any
    _applies_weights = True

    def __init__(
        self,
        *args: Any,
        alpha: float = 0.6,
        beta: float | Callable[[float], float] = 0.4,
        **keywords: Any,
    ) -> None:
        self.alpha, self.beta = alpha, beta
        _table.check_number("alpha", alpha, 4)
        _table.check_number("beta", beta(1.0) if callable(beta) else beta, 16)
        super().__init__(*args, **keywords)

    def _setup_model(self) -> None:
        kind = self.replay_buffer_class = self.replay_buffer_class or ReplayBuffer
        if not issubclass(kind, ReplayBuffer) or issubclass(kind, HerReplayBuffer):
            raise ar.InvalidInput(
                f"replay_buffer_class is {kind.__name__} of {kind.__module__}, but PrioritizedDQN "
                "needs apex_replay_adapters.sb3.ReplayBuffer, or None"
            )
        with warnings.catch_warnings():
            _model.hide_false_warning(kind)
            super()._setup_model()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer, optimizer = self.replay_buffer, self.policy.optimizer
        self._check_buffer()
        beta = self.beta(self._current_progress_remaining) if callable(self.beta) else self.beta
        _table.check_number("beta", beta, 16)
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)
        total_loss = 0.0
        for _ in range(gradient_steps):
            batch = buffer._draw(batch_size)
            errors = self._td_errors(buffer._samples(batch, self._vec_normalize_env))
            weights = (batch.probability.min() / batch.probability) ** beta
            huber = torch.nn.functional.huber_loss(
                errors, errors.new_zeros(len(batch)), reduction="none"
            )
            loss = (buffer.to_torch(weights.astype(np.float32)) * huber).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            buffer._update(batch, errors.detach().cpu().numpy())
            total_loss += loss.item()
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        self.logger.record("train/beta", beta)

    def _check_buffer(self) -> None:
        """The buffer may be one that the user made and assigned, or the model may have changed."""
        buffer = self.replay_buffer
        names = ["alpha", "n_steps"]
        if self.n_steps > 1:
            names.append("gamma")
        for name in names:
            if (its := getattr(buffer, name, None)) != getattr(self, name):
                raise ar.InvalidInput(
                    f"the model has {name}={getattr(self, name)}, but its replay buffer has {its}; "
                    "give it an apex_replay_adapters.sb3.ReplayBuffer with the same options"
                )
        buffer._is_weighted = True

    def _td_errors(self, samples: Any) -> Any:
        """(B,): Q(obs, action) - (reward + discount * max Q_target(next_obs))."""
        discounts = self.gamma if samples.discounts is None else samples.discounts
        with torch.no_grad():
            best = self.q_net_target(samples.next_observations).amax(dim=1, keepdim=True)
            targets = samples.rewards + (1 - samples.dones) * discounts * best
        return (self.q_net(samples.observations).gather(1, samples.actions.long()) - targets)[:, 0]
