"""Matrix multiplication: shapes and threads for every device, around the engine that its family supplies."""
