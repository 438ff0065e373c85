"""Penalised paths, and the choice of one model from them."""
