"""What binds any operator to PyTorch. It knows none of them."""
