"""Importing this calls `patch()`, for a gin file, which every training process reads."""

from hyperfuse.integrations.generative_recommenders import patch

patch()
