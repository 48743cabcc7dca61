"""Data as users hold it: nested structures, arrays, `tf.data` datasets and Python streams."""
