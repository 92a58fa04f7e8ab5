"""What the benchmark commands share. It needs Linux and nothing beyond the standard library."""
