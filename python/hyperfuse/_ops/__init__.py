"""The compiled operators as PyTorch knows them: shapes, gradients and shardings."""
