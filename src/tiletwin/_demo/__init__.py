"""What `tiletwin demo` shows. Every figure is computed when it runs."""
