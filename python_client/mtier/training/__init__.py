"""Helpers that make a model fit: activations, optimizer state, weights and parking."""
