"""Each paper's figures and claims, from the finished runs of its experiments."""
