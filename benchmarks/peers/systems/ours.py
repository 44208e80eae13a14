"""apex-replay as it is in this folder."""

from . import (
    ours_choosing,
    ours_rollouts,
    ours_served,
    ours_simulators,
    ours_single_rows,
    ours_timed,
    ours_windows,
    ours_world_models,
)

CASES = ours_served.CASES | ours_timed.CASES | ours_windows.CASES | ours_rollouts.CASES
CASES |= ours_world_models.CASES | ours_choosing.CASES
CASES |= ours_single_rows.CASES
CASES |= ours_simulators.CASES
