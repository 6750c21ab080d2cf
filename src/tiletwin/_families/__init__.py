"""Each kind of chip, as one package behind the interface in `_ops.family`."""
