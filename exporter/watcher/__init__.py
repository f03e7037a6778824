"""Code that watches the ranks from outside. It never imports torch."""
