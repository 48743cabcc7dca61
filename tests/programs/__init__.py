"""Programs for `check`. Each gives the arguments of one call: a model and its data."""
