"""What augmenting, tapping and drawing images takes."""
