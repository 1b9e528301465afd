"""The HSTU layer, its routes and its stack."""
