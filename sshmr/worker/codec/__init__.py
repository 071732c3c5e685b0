"""Keys, values and numbers as bytes."""
