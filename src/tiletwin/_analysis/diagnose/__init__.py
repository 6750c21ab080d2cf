"""Is a card's output rounding, or a bug?"""
