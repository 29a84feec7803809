"""Which images a batch is drawn from: cheap scores that rank them, and the sampler that follows those."""
