"""hyperfuse in other projects' models. None of those is imported until it is needed."""

from hyperfuse.integrations import generative_recommenders, nvidia, torcheasyrec, transformers

__all__ = ["generative_recommenders", "nvidia", "torcheasyrec", "transformers"]
