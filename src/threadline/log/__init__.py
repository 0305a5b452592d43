"""Append-only streams: group commit, checksums and delivery to live readers."""
