"""The libraries that drive Tensix, one module each."""
