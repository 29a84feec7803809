"""What the tests and the benchmarks both set up: a toy task, and whole deployments on loopback."""
