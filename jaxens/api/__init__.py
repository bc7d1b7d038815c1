"""The functions that users call: checks and host work around jitted calls."""
