"""Other people's protocols. Each translates requests into commands and projects a run's events, and stores nothing."""
