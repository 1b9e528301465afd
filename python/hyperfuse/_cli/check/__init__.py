"""The `check` command: every operator against its formula."""
