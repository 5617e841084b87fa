"""Optimizers on `ens.stacked`, which train each member as a model of its own."""
