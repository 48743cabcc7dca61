"""What outputs and labels mean: heads, tasks, masks and weights."""
