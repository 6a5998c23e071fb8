"""The Jetstream client, and frame validation."""
