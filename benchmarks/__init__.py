"""Measurements against real server processes. Run one at a time, on an otherwise idle machine."""
