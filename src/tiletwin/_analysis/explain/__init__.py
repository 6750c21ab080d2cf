"""Where an op's error comes from."""
