"""The rules of a thread, as pure functions. Nothing here does I/O, reads a clock or draws a random number."""
