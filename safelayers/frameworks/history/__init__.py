"""The history of a tensor: each framework's operations, in one vocabulary."""
