"""Options: their spelling and rules, the memory limits, and the plan that each shard is given."""
