"""Weights, configuration and argument checks, for torch and for Keras."""
