"""Talking to a Threadline server. This package imports the core and nothing else of the server."""
