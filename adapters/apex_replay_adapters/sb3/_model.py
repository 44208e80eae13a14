"""What a buffer takes from the model that builds or loads it.

SB3 tells a custom buffer neither `n_steps` nor `gamma`, and tells a buffer that it unpickles
nothing at all. It has no hook for either, so this file finds the model among the callers.
"""

import inspect
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple, cast

from stable_baselines3.common import off_policy_algorithm, save_util

import apex_replay as ar
from apex_replay_adapters import _table
from apex_replay_server import Local

RETURN_OPTIONS = ("n_steps", "gamma")
# A model with this attribute, which is saved with it, has the options that its buffer used.
_WRITTEN_BACK = "_has_options_of_its_buffer"


class ModelLoad(NamedTuple):
    """A call of `DQN.load` or the like, which is under way."""

    algorithm: type
    keywords: dict[str, Any]  # the call's own dict, which it will assign to the model
    given: dict[str, Any]  # those, and its custom_objects


def builder_of(buffer: object) -> Any:
    """The model that is now making this as its replay buffer, or None."""
    model = _model_in("_setup_model")
    if model is None or model.replay_buffer is not None:
        return None
    return model if type(buffer) is model.replay_buffer_class else None


def buffer_loader() -> Any:
    """The model whose `load_replay_buffer` is under way, or None."""
    return _model_in("load_replay_buffer")


def model_load() -> ModelLoad | None:
    load = off_policy_algorithm.OffPolicyAlgorithm.load
    for frame in _callers():
        if frame.f_code is load.__code__:
            names = frame.f_locals
            given = (names["custom_objects"] or {}) | names["kwargs"]
            return ModelLoad(names["cls"], names["kwargs"], given)
    return None


def saved_keywords() -> dict[str, Any]:
    """The `replay_buffer_kwargs` of the file that is being loaded, which SB3 has yet to read."""
    name = "replay_buffer_kwargs"
    for frame in _callers():
        if frame.f_code is save_util.json_to_data.__code__:
            entry = json.dumps({name: frame.f_locals["json_dict"].get(name)})
            return save_util.json_to_data(entry).get(name) or {}
    return {}


def is_copy() -> bool:
    """Whether the pickling under way is for `copy` or for a child process, rather than a file."""
    modules = ("copy", "multiprocessing.reduction")
    return any(frame.f_globals.get("__name__") in modules for frame in _callers())


def applies_weights(algorithm: type) -> bool:
    """Whether the algorithm sets priorities, and corrects for them in its loss."""
    return getattr(algorithm, "_applies_weights", False)


def chosen_for(model: Any) -> dict[str, Any]:
    """The model's `n_steps` and `gamma`, less those that were left at their defaults."""
    chosen = {name: getattr(model, name) for name in RETURN_OPTIONS if hasattr(model, name)}
    for kind in type(model).__mro__:
        parameters = inspect.signature(vars(kind).get("__init__", object.__init__)).parameters
        for name in chosen.keys() & parameters.keys():
            # Not `==`: a gamma of 0.99 that the user wrote is a choice, and is another object.
            if chosen[name] is parameters[name].default:
                del chosen[name]
    return chosen


def agreed(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """What the user chose of `n_steps` and `gamma`, on the model or in the buffer's keywords."""
    of_model, load = chosen_for(model), model_load()
    if load is None:
        _check_agreement(of_model, keywords)
        return of_model | keywords
    if hasattr(model, _WRITTEN_BACK):
        keywords = {name: getattr(model, name) for name in keywords}
    # Where a saved model and its keywords differ otherwise, its buffer had used the keywords.
    return of_model | keywords | given_to(load)


def given_to(load: ModelLoad) -> dict[str, Any]:
    """The `n_steps` and `gamma` that this call was given, in either way."""
    direct = return_options_in(load.given)
    keywords = return_options_in(load.given.get("replay_buffer_kwargs") or {})
    _check_agreement(direct, keywords)
    return direct | keywords


def return_options_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in RETURN_OPTIONS if options.get(name) is not None}


def alpha_for(model: Any, keyword: float | None) -> float | None:
    alpha: float | None = model.alpha if applies_weights(type(model)) else None
    load = model_load()
    is_saved = load is not None and "replay_buffer_kwargs" not in load.given
    if keyword is None or is_saved or keyword == (alpha or 0):
        return alpha
    if alpha is not None:
        raise ar.InvalidInput(
            f"replay_buffer_kwargs has alpha={keyword}, but the model has alpha={alpha}; give "
            "alpha only to the model"
        )
    raise ar.InvalidInput(
        f"replay_buffer_kwargs has alpha={keyword}, but {type(model).__name__} sets no priorities "
        "and applies no importance weights; leave alpha out, or use PrioritizedDQN"
    )


def write_back(model: Any, options: dict[str, Any]) -> None:
    """Makes the model say what its buffer does, so that its targets and its saved file agree."""
    vars(model).update(options | {_WRITTEN_BACK: True})
    keywords = fit_to_save(model.replay_buffer_kwargs)
    for name in options.keys() & keywords.keys():
        keywords[name] = options[name]
    model.replay_buffer_kwargs = keywords


def fit_to_save(keywords: dict[str, Any]) -> dict[str, Any]:
    """A copy of `replay_buffer_kwargs` for `model.save`, with no token's text and no Local."""
    fit: dict[str, Any] = dict(_table.fit_to_pickle(cast(_table.Access, keywords)))
    if isinstance(fit.get("address"), Local):
        del fit["address"]
    return fit


def hide_false_warning(kind: type) -> None:
    """SB3 warns that a custom buffer ignores the model's `n_steps`, and names it by `__name__`.

    It does so before it calls any code of the buffer, so only a filter that is already there can
    hide that. This one matches no other warning, module or class.
    """
    message = rf"`n_steps=\d+` is ignored .*`{re.escape(kind.__name__)}`"
    warnings.filterwarnings(
        "ignore", message, UserWarning, re.escape(off_policy_algorithm.__name__)
    )


def _check_agreement(of_model: dict[str, Any], keywords: dict[str, Any]) -> None:
    for name in of_model.keys() & keywords.keys():
        if keywords[name] != of_model[name]:
            raise ar.InvalidInput(
                f"replay_buffer_kwargs has {name}={keywords[name]}, but the model has "
                f"{name}={of_model[name]}; give {name} only to the model"
            )


def _model_in(method: str) -> Any:
    for frame in _callers():
        if frame.f_code.co_name == method:
            owner = frame.f_locals.get("self")
            if isinstance(owner, off_policy_algorithm.OffPolicyAlgorithm):
                return owner
    return None


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
