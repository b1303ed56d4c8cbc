"""Learning from positives: the distinct items of encoded rows, negatives, and ranking metrics."""
