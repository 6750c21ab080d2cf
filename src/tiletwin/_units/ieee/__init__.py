"""Plain IEEE operations that NumPy lacks."""
