"""mHC in models from Hugging Face's transformers: those that have it, and those that do not yet."""

from hyperfuse.integrations.transformers._add import add_hyper_connections, from_pretrained
from hyperfuse.integrations.transformers._explain import explain
from hyperfuse.integrations.transformers._patch import patch, unpatch

__all__ = ["add_hyper_connections", "explain", "from_pretrained", "patch", "unpatch"]
