"""From flags, a config file or the arguments of `run()` to a `LaunchPlan`."""
