"""The keys and values that HSTU layers keep between calls."""
