"""Generated programs, each run on stock Keras and with our parts.

    python -m tests.differential 7               one seed, in the active configuration
    python -m tests.differential 0:100           a range
    python -m tests.differential MobileNet       a model of `keras.applications`
    make soak                                    thousands, in all configurations

To add a part, add an entry to a table in `bodies`, `heads`, `optimizers`, `objectives`,
`overrides` or `variants`. The generator draws from those tables.
"""
