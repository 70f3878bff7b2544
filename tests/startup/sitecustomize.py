"""The Makefile puts this folder on PYTHONPATH, so each Python of a test run starts with this."""

import gc

# Full collections search all that has been imported, and take a sixth of the time that importing
# torch and transformers does. Young garbage is collected as often as usual.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
