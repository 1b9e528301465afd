"""Context parallelism: a batch whose rows are spread over the ranks of a group."""
