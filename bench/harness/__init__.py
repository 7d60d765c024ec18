"""What the rows of `bench/run` are made with."""
