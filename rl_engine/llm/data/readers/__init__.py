"""Readers of rows: one for each format. `detect.open_rows` picks the right one."""
