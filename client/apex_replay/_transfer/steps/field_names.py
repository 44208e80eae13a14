"""What other programs call the fields of a step, and the arrays that mark its episode."""

import re
from collections.abc import Collection, Mapping

from apex_replay._transfer.files.column import Column
from apex_replay_core.codec.schema import listed
from apex_replay_core.errors import InvalidInput

# Patterns take any letter case, and a dot for a slash. A role's first match counts.
_ROLES = {
    "obs": ("obs|obses|observations?", "states?"),
    "next_obs": ("next[_/](obs|obses|observations?)|(obs|observations?)_next|new_obs",),
    "action": ("actions?|acts?|acs",),
    "reward": ("(next/)?rewards?|rews?",),
    "terminated": ("(next/)?terminateds?|terminals?|terminations?|is_terminal",),
    "truncated": ("(next/)?truncateds?|timeouts?|truncations?|time_outs?",),
    "done": ("(next/)?dones?",),
}
_NEXT_STATE = "next[_/]states?"
FLAGS = ("terminated", "truncated", "done")

_EPISODE = "(episode|ep|eps|traj|trajectory|rollout|demo)"
# With a row for each step.
EPISODE_IDS = f"episodes?|(collector/)?{_EPISODE}_?(ids?|idxs?|index|indices|num|number)"
ENV_IDS = "env_?(ids?|idxs?|index|indices)"
POSITIONS = "episode_step|frame_index"
STARTS = f"is_first|is_init|new_episode|{_EPISODE}_starts?"
LASTS = f"is_last|{_EPISODE}_ends?"
# With a row for each episode.
OFFSETS = f"indices|offsets|{_EPISODE}_(ends?|starts?|offsets|idxs|indices|boundaries)"
LENGTHS = f"{_EPISODE}_(lengths?|lens?)"
OF_EPISODES = f"{OFFSETS}|{LENGTHS}|{_EPISODE}_(returns?|rets|rewards?)"
# All of Dreamer's other arrays are parts of its observation. DreamerV3 also saves its latents.
DREAMERS_OWN = (
    "discount|logprob|log[_/].*|stepid|id|reset|priority|prev_(action|reward)"
    "|(enc|dyn|dec)/.*|deter|stoch"
)


def matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name.replace(".", "/"), re.IGNORECASE))


def is_vital(name: str) -> bool:
    """Whether items would be wrong or useless without the array of this name."""
    roles = "|".join(tiers[0] for tiers in _ROLES.values())
    markers = "|".join([EPISODE_IDS, STARTS, LASTS, OFFSETS, LENGTHS])
    return matches(f"({roles})(/.*)?|{markers}", name)


def is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


class Names:
    """Looks up the arrays of one file by what they are.

    Args:
        pinned: names that --rename has given to themselves, which mean nothing else.
    """

    def __init__(self, columns: Mapping[str, Column], pinned: Collection[str]) -> None:
        self._columns = {name: column for name, column in columns.items() if not column.is_scalar}
        self._free = [n for n in self._columns if not any(is_within(n, pin) for pin in pinned)]

    def like(self, pattern: str) -> list[str]:
        return [name for name in self._free if matches(pattern, name)]

    def candidates(self, role: str) -> dict[str, dict[str, str]]:
        """The arrays or groups that may have this role, starting with the one of our name for it.

        Each has its arrays' names, and what those become. A flag's namesakes are all there, since
        they must agree. For other roles our own name settles it.
        """
        own = {name: name for name in self._columns if is_within(name, role)}
        found = {role: own} if own and (role != "done" or role in self._free) else {}
        if found and role not in FLAGS:
            return found
        tiers = _ROLES[role]
        if role == "next_obs" and any(matches("states?", h) for h in self.candidates("obs")):
            tiers = (*tiers, _NEXT_STATE)
        for pattern in tiers:
            rest = "" if role in FLAGS else "/.*|"
            for name in self._free:
                path = name.replace(".", "/")
                if match := re.fullmatch(f"(?:{pattern})(?P<rest>{rest})", path, re.IGNORECASE):
                    found.setdefault(name[: match.start("rest")], {})[name] = role + match["rest"]
            if found:
                break
        return found

    def of_role(self, role: str) -> dict[str, str]:
        """The arrays of the one candidate, and what their names become."""
        found = self.candidates(role)
        if len(found) > 1:
            raise InvalidInput(
                f"each of {listed(found)} may be the steps' {role}; say which one is, as in "
                f"--rename {next(iter(found))}={role}"
            )
        return next(iter(found.values()), {})

    @property
    def is_dreamers(self) -> bool:
        """Whether its episodes are marked as Dreamer and RLDS do it, by their observations."""
        return bool(self.like("is_first") and self.like("is_last|is_terminal"))
