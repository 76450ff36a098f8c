"""Where metering keeps its state: Redis, or the embedded stand-in and its file."""
