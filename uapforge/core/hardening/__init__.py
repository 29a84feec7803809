"""Fine-tuning a model against universal perturbations, and proving the result."""
