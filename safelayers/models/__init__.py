"""SafeModel and input gradients."""
