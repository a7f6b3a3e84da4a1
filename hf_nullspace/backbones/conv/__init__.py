"""The conv nets of the GPCNS paper, which train whole, from random weights."""
