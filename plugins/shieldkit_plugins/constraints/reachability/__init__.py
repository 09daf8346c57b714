"""`Reachability`: safety for ever, or a bound on each episode's risk, from a transition table."""
