"""The benchmark: `cases` says what is timed, `measure` how, and `report` shows it."""
