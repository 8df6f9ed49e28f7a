"""Rented machines: providers, leases, the budget, and the layers of tear-down."""
