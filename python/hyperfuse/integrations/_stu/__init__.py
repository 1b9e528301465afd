"""What Meta's ranking modules share with TorchEasyRec's, which derive from them."""
