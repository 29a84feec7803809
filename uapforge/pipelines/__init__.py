"""What release pipelines ask of many jobs: gates and sweeps."""
