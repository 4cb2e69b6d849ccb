"""Samplers on devices of their own, which decode while the actor trains."""
