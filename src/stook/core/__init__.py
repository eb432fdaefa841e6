"""From a caller's arrays to a launch: intake, the plan cache, results. Knows no operation."""
