"""hyperfuse in Meta's generative-recommenders: a patch of its classes, and drop-in functions."""

from hyperfuse.integrations._stu.attention import delta_hstu_mha, hstu_mha
from hyperfuse.integrations.generative_recommenders._patch import patch, unpatch

__all__ = ["delta_hstu_mha", "hstu_mha", "patch", "unpatch"]
