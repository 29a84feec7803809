"""What the API and the workers share: the broker, the file store, and the chores that keep them in step."""
