"""The HTTP interface. It translates requests for the engine, and decides nothing."""
