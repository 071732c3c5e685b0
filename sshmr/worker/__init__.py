"""What runs on a host: Python 3.8+, the standard library alone, nothing from above this package."""
