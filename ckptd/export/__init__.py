"""Weights to safetensors, streamed and bit-exact."""
