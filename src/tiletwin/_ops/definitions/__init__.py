"""The ops. A module here declares each with `_ops.op.op`, and needs nothing else but its line in `__init__.pyi`."""
