"""apex-replay as it is in this folder."""

from . import ours_rollouts, ours_served, ours_timed, ours_windows

CASES = ours_served.CASES | ours_timed.CASES | ours_windows.CASES | ours_rollouts.CASES
