"""`tiletwin verify --target torch`: holds a whole card, with PyTorch on it, against the model of that card."""
