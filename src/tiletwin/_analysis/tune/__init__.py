"""The cheapest setting that passes a gate."""
