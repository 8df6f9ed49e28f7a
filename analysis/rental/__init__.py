"""Rented machines: their leases, their budget, and every way of getting rid of them."""
