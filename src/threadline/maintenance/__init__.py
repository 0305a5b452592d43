"""Looking after what is stored: compaction and retention in the background, and the tools that operators run."""
