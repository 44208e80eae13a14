"""The environment variables that a service reads, and those that only look like them."""

import difflib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from apex_replay_core.errors import InvalidInput
from apex_replay_server.config.plan import SCHEDULERS_JOB_VARIABLES
from apex_replay_server.config.settings import OPTION_NAMES
from apex_replay_server.config.spelling import option_name

log = logging.getLogger("apex_replay_server")

_PREFIX = "APEX_REPLAY_"
# The container image's own defaults, which rank below the config file.
_IMAGE_DEFAULTS = {"image_host": "host", "image_data_dir": "data_dir"}
_NAMES = OPTION_NAMES | {"config", "token"}
# What other parts of apex-replay read, and what Kubernetes and Docker's links set for a service
# whose name starts with "apex-replay".
_OTHER_NAMES = re.compile(r"kernels|env_.*|(.*_)?(service_(host|port.*)|port_\d+_(tcp|udp|sctp).*)")
_SERVICE_LINKS = ("tcp://", "udp://", "sctp://")
# A variable with one of these words is taken for an attempt to close the service.
_ACCESS_WORDS = re.compile(r"token|tls|ssl|cert|auth|secret|password|api_?key")
# difflib's ratio from which a name counts as a misspelt option: DATA does, and SERVER does not.
_LEAST_LIKENESS = 0.65
# These options are as close as that to common words: DEVICE, SERVICE, TABLE.
_LIKE_COMMON_WORDS = frozenset({"evict", "max_uses", "writable"})
_LEAST_LIKENESS_TO_THOSE = 0.8


class EnvironmentVariable(NamedTuple):
    spelled: str
    value: str


def read(environment: Mapping[str, str]) -> dict[str, EnvironmentVariable]:
    """By the option that each sets, or "config" or "token". It refuses a misspelt one."""
    found = {}
    for name, variable in _with_prefix(environment):
        if name in _NAMES:
            found[name] = variable
        elif _is_stray(name):
            _refuse_if_misspelt(name, variable)
    return found


def image_defaults(environment: Mapping[str, str]) -> dict[str, EnvironmentVariable]:
    """By option. An option's own variable takes the default away, even if it is empty."""
    return {
        option: variable
        for name, variable in _with_prefix(environment)
        if (option := _IMAGE_DEFAULTS.get(name)) and _PREFIX + option.upper() not in environment
    }


def warn_of_strays(environment: Mapping[str, str]) -> None:
    """A name that is like no option's is no error, since users' programs have variables too."""
    for name, variable in _with_prefix(environment):
        if _is_stray(name):
            log.warning("%r is ignored, being no option", variable.spelled)


def scheduler_run(environment: Mapping[str, str]) -> str:
    """Names this run of a scheduler's job, which a requeue ends. It is empty outside one."""
    names = (*SCHEDULERS_JOB_VARIABLES, "SLURM_RESTART_COUNT")
    return " ".join(f"{name}={environment[name]}" for name in names if name in environment)


def _with_prefix(environment: Mapping[str, str]) -> Iterator[tuple[str, EnvironmentVariable]]:
    for spelled, value in environment.items():
        is_ours = spelled.upper().startswith(_PREFIX)
        if is_ours and value.strip() and not value.startswith(_SERVICE_LINKS):
            yield option_name(spelled[len(_PREFIX) :]), EnvironmentVariable(spelled, value)


def _is_stray(name: str) -> bool:
    return not (name in _NAMES or name in _IMAGE_DEFAULTS or _OTHER_NAMES.fullmatch(name))


def _refuse_if_misspelt(name: str, variable: EnvironmentVariable) -> None:
    close = difflib.get_close_matches(name, _LIKE_COMMON_WORDS, 1, _LEAST_LIKENESS_TO_THOSE)
    close += difflib.get_close_matches(name, _NAMES - _LIKE_COMMON_WORDS, 1, _LEAST_LIKENESS)
    if close:
        advice = f"Did you mean {_PREFIX}{close[0].upper()}?"
    elif _ACCESS_WORDS.search(name):
        advice = f"To close the service, set {_PREFIX}TOKEN, or token_file or the tls_ options."
    else:
        return
    raise InvalidInput(
        f"the variable {variable.spelled} is no option, so it would have no effect. {advice} If it "
        f"is your own, give it a name that does not start with {_PREFIX}."
    )
