"""What vector ops are built from: a device's core, the drivers around it, and the reduce programs' interpreter."""
