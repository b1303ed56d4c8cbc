"""One training loop and its two back ends."""
