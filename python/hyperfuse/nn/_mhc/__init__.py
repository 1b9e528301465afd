"""The modules of mHC."""
