"""What takes the training loop's steps: the CPU kernel, or XLA."""
