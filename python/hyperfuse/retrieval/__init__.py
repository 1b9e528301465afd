"""Training against a table of items, and searching it. No function synchronises."""

from hyperfuse.retrieval._loss import sampled_softmax_loss
from hyperfuse.retrieval._top_k import rank, top_k

__all__ = ["rank", "sampled_softmax_loss", "top_k"]
