"""The pydantic models that the API, CLI, worker and docs share."""
