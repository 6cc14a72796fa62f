"""Exports weights to safetensors, as a stream and bit for bit."""
