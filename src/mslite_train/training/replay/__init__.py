"""`fit(replay=...)`: what a run takes from a replay memory, and what the memory keeps of that run."""
