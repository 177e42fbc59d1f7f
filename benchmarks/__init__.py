"""skate measured against Ray and other runtimes. Run `python -m benchmarks --help`."""
