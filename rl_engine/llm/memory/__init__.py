"""The memory plan of a run, which is made from the model's config before any weight loads."""
