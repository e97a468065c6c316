"""Real servers, processes and a raw client, shared by the tests and the benchmarks."""
