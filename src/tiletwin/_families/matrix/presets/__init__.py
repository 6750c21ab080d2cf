"""The libraries that drive these chips, one module each."""
