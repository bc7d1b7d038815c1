"""Protocols and numerical building blocks. Private, but for what `jaxens` exports."""
