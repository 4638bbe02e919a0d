"""Routing, and the experts' grouped matmuls."""
