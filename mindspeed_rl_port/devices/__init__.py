"""Devices: the only place with vendor calls or patches to torch."""
