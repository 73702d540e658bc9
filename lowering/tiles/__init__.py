"""The machine model: targets, tile mapping, planners, memory and cycles. No JAX here."""
