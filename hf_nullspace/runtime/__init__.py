"""Processes, number formats and clocks: what the layers above need from the machine."""
