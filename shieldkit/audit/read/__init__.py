"""Reading logs: summaries, explanations and replays."""
